// What Convert is about to do, and what became of it last time.

import { api } from "../../../scripts/api.js";
import { app } from "../../../scripts/app.js";
import { button, counted, el, errorNotice, line, notice } from "../dom.js";
import { activeOrigin, effectiveValues, placeOf } from "../graph.js";
import { panelOf, registerPanel } from "../panel.js";
import { ask } from "../requests.js";
import { calibrationLabel, calibrationList } from "./calibrate_panel.js";
import { wiringChanged } from "./changes.js";
import { RunPanel, withoutResult } from "./run_panel.js";

const warning = ([message, remedy]) => notice("warning", message, remedy);

const calibrationsNamed = async (name) => (await ask("calibrations", { name })).files ?? [];

async function lastRecordedBy(node) {
  if (!node) return undefined;
  const { run } = await ask("last_run", { node: node.type, ...placeOf(node) });
  return run?.output?.calibration?.[0];
}

class ConvertPanel extends RunPanel {
  irrelevant = ["overwrite", "wait_for_runs", "discard_calibration"];

  get calibrateNode() {
    return activeOrigin(this.node, this.node.getInputLink(this.node.findInputSlot("calibration")));
  }

  /** The name that the linked Calibrate node has now, if there is such a node. */
  get recordingName() {
    return panelOf(this.calibrateNode) ? effectiveValues(this.calibrateNode).filename_prefix : undefined;
  }

  wiring() {
    return [super.wiring(), this.recordingName];
  }

  /** Not a new prompt, which is how a calibration grows. */
  upstreamChanged(run) {
    return wiringChanged(run);
  }

  /** The calibration that came through the link last time, unless the wiring or its Calibrate node's name is new. */
  async linkedCalibration(values, run) {
    if (values.calibration !== undefined) return undefined;
    const used = wiringChanged(run) ? undefined : run?.output?.panel?.[0].calibration;
    const name = used ?? (await lastRecordedBy(this.calibrateNode));
    if (!name) return undefined;
    const [last] = await calibrationsNamed(name);
    if (this.recordingName === undefined) return last;
    return (await calibrationsNamed(this.recordingName)).find((file) => file.name === last?.name);
  }

  async facts(values, run) {
    const linked = await this.linkedCalibration(values, run);
    return { patterns: [], warnings: [], calibration: linked, ...(await ask("convert_preview", { inputs: values })) };
  }

  /** Queues this node alone, without sampling again. The workflow stays as it is. */
  async convertOnce(changes) {
    const { values, run, facts } = this.data;
    try {
      const prompt = await app.graphToPrompt();
      const { inputs } = prompt.output[run.id];
      if (facts.calibration) {
        inputs.calibration = values.calibration ?? facts.calibration.name; // A typed name stays as it was typed.
        delete inputs.after;
      }
      Object.assign(inputs, changes);
      await api.queuePrompt(0, prompt, { partialExecutionTargets: [run.id] });
      this.view({ refusal: null });
    } catch (error) {
      this.view({ refusal: { cause: String(error) } });
    }
  }

  replaceButton(label) {
    return button(label, "Converts, and replaces the file.", () => this.convertOnce({ overwrite: true }));
  }

  outcome({ values, run, facts }) {
    if (run.state === "failed" && facts.exists && run.message.includes("discard_calibration")) {
      const discard = () => this.convertOnce({ overwrite: true, discard_calibration: true });
      return [
        warning([`${facts.file} is calibrated, and was kept.`, "Replace it with a file that has no calibration?"]),
        button("Replace it without a calibration", "The calibrated file is then gone.", discard),
      ];
    }
    if (run.state === "failed" && facts.exists && run.message.includes("already exists")) {
      return [withoutResult(run), this.replaceButton("Replace it")];
    }
    const result = run.output?.panel?.[0];
    if (!result) return run.state === "finished" ? [] : [withoutResult(run)];
    if (result.state === "waiting") {
      if (values.wait_for_runs !== undefined && values.wait_for_runs !== run.inputs.wait_for_runs) return [];
      const now = button("Convert now", "With the runs so far.", () => this.convertOnce({ wait_for_runs: 1 }));
      return [notice("waiting", result.title, "Run another prompt."), facts.calibration?.runs > 0 && now];
    }
    if (result.state !== "planned" && result.file === facts.file && !facts.exists) {
      return [warning([`${result.file} is no longer there.`, "Run again to make it."])];
    }
    if (result.state !== "planned" && result.file === facts.file && result.stamp !== facts.stamp) {
      return [warning([`${result.file} has been replaced since this run.`, "The Inspect node shows what it holds."])];
    }
    if (result.state === "kept") return [warning([result.title]), this.replaceButton("Convert again")];
    return [
      line(result.title, "b.title"),
      ...result.lines.map((text) => line(text)),
      ...result.warnings.map(warning),
      el("details", {}, el("summary", {}, "How it is made"), result.record.map((text) => line(text))),
    ];
  }

  plan({ note, advice, file, exists, patterns, discarded_runs: runs }) {
    return [
      ...[note, advice].filter(Boolean).map((text) => line(text, "div.dim")),
      file && line(exists ? `${file} is already in the output folder.` : `Will write ${file}`),
      runs > 0 && line(`It is tuned to ${counted(runs, "run")}, and this conversion has no calibration that tunes it.`, "div.slow"),
      ...patterns.map((text) => line(text)),
    ];
  }

  draw({ values, run, facts, isOutdated }) {
    const problem = facts.error;
    const isCurrent = run && (!isOutdated || run.state === "running");
    const result = isCurrent && !problem && run.output?.panel?.[0];
    const said = (result?.warnings ?? []).map(([message]) => message);
    const outcome = isCurrent && (!problem || run.state === "running") ? this.outcome(this.data) : [];
    return [
      problem && errorNotice(problem),
      outcome,
      this.viewState.refusal && errorNotice(this.viewState.refusal),
      !result?.lines && this.plan(facts),
      facts.warnings.filter(([message]) => !said.includes(message)).map(warning),
      facts.calibration && el("div.row.lora", {}, calibrationLabel(facts.calibration)),
      values.calibration !== undefined && calibrationList(this, "calibration", "No calibration"),
    ];
  }
}

registerPanel("QuantLoaderConvert", (node) => new ConvertPanel(node));
