// The calibrations under the node's name, each with its runs and a way to start over, and a list to pick one from.

import { app } from "../../../scripts/app.js";
import { button, counted, el, errorNotice, line } from "../dom.js";
import { refreshPanels, registerPanel } from "../panel.js";
import { ask } from "../requests.js";
import { RunPanel, withoutResult } from "./run_panel.js";

export const calibrationLabel = ({ name, runs }) => [
  line(name, "span.grow"),
  el("b.count", {}, counted(runs, "run")),
];

function pick(panel, widgetName, value) {
  const widget = panel.node.widgets.find((each) => each.name === widgetName);
  app.canvas.emitBeforeChange();
  widget.value = value;
  widget.callback?.(value);
  app.canvas.emitAfterChange();
  panel.view({ list: null });
}

/**
 * A button, and the list while that is open. The widget stays a text box, so that a link can feed it.
 * `none` labels an entry that empties the widget.
 */
export function calibrationList(panel, widgetName, none) {
  const { list } = panel.viewState;
  const toggle = async () => panel.view({ list: list ? null : await ask("calibrations", {}) });
  const opener = button(list ? "Close the list" : "Pick a calibration…", "Those in the output folder.", toggle);
  if (!list) return [opener];
  if (!list.files?.length) return [opener, el("div.dim", {}, list.error?.cause ?? "None has been recorded yet.")];
  const entry = (value, label) =>
    el("button.row.choice", { type: "button", onclick: () => pick(panel, widgetName, value) }, label);
  const entries = list.files.map((file) => entry(file.name, calibrationLabel(file)));
  return [opener, el("div.text.choices", {}, entries, none && entry("", none))];
}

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
    if (!files.length) return "Nothing is recorded under this name yet. Each run will add to it.";
    if (!files.some((file) => file.name === this.calibration)) return "A run adds to its model's own, or starts one.";
    if (files.length > 1) return `The model that ran here last adds to ${this.calibration}.`;
    return "Each new prompt or seed adds a run.";
  }

  draw({ values, run, facts: { files, error }, isOutdated }) {
    const problem = error ?? this.viewState.refusal;
    return [
      problem && errorNotice(problem),
      !problem && !isOutdated && run?.state === "failed" && withoutResult(run),
      files && [...files.map((file) => this.row(file)), line(this.hint(files), "div.dim")],
      values.filename_prefix !== undefined && calibrationList(this, "filename_prefix"),
    ];
  }
}

for (const type of ["QuantLoaderCalibrate", "QuantLoaderWanVideoCalibrate"]) {
  registerPanel(type, (node) => new CalibratePanel(node));
}
