// The calibrations under the node's name, each with its runs and a way to start over.

import { counted, el } from "../dom.js";
import { refreshPanels, registerPanel } from "../panels.js";
import { calibrationLabel, calibrationList } from "./calibration_list.js";
import { ask, button, line, RunPanel, withoutResult } from "./run_panel.js";

class CalibratePanel extends RunPanel {
  irrelevant = ["rank_layers"];

  /** The one that the node's model adds to, which is known once the node has run. */
  get calibration() {
    return this.data?.isOutdated ? undefined : this.data?.run?.output?.calibration?.[0];
  }

  async facts({ filename_prefix: typed }, run) {
    const name = typed ?? run?.output?.calibration?.[0];
    return name === undefined ? { files: [] } : ask("calibrations", { name });
  }

  async reset(name) {
    const { error } = await ask("reset_calibration", { name });
    this.view({ resetting: null, refusal: error });
    if (!error) refreshPanels(true);
  }

  row(file) {
    if (file.name === this.viewState.resetting) {
      return el(
        "div.row",
        {},
        line(`Delete ${file.name} and its ${counted(file.runs, "run")}?`, "span.grow"),
        button("Delete", "This cannot be undone.", () => this.reset(file.name)),
        button("Keep", "", () => this.view({ resetting: null })),
      );
    }
    const isOther = this.calibration !== undefined && file.name !== this.calibration;
    const title = isOther ? "Not of the model that ran here last, or from an earlier version of the pack." : "";
    const reset = button("Reset", "Delete it, and start over.", () => this.view({ resetting: file.name }));
    return el(isOther ? "div.row.other" : "div.row", { title }, calibrationLabel(file), reset);
  }

  hint(files) {
    if (!files.length) return "Nothing is recorded under this name yet. Each sampling run will add to it.";
    if (!files.some((file) => file.name === this.calibration)) return "A run adds to its model's own, or starts one.";
    return files.length > 1 ? `The model that ran here last adds to ${this.calibration}.` : "Each sampling run adds to it.";
  }

  draw({ values, run, facts: { files, error }, isOutdated }) {
    const problem = error ?? this.viewState.refusal;
    return [
      problem && line(problem, "div.notice.error"),
      !problem && !isOutdated && run?.state === "failed" && withoutResult(run),
      files && [...files.map((file) => this.row(file)), line(this.hint(files), "div.dim")],
      values.filename_prefix !== undefined && calibrationList(this, "filename_prefix"),
    ];
  }
}

for (const type of ["QuantLoaderCalibrate", "QuantLoaderWanVideoCalibrate"]) {
  registerPanel(type, (node) => new CalibratePanel(node));
}
