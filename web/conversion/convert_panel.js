// What Convert is about to do, and what became of it last time.

import { api } from "../../../scripts/api.js";
import { app } from "../../../scripts/app.js";
import { notice } from "../card.js";
import { el } from "../dom.js";
import { effectiveValues, savedWidgets } from "../graph.js";
import { after } from "../panel.js";
import { panelOf, registerPanel } from "../panels.js";
import { calibrationLabel, calibrationList } from "./calibration_list.js";
import { ask, button, line, prose, RunPanel, withoutResult } from "./run_panel.js";

const warning = ([message, remedy]) => notice("warning", prose(message), remedy);

const calibrationsNamed = async (name) => (await ask("calibrations", { name })).files ?? [];

/** A workflow from before `wait_for_runs` converted after one run, and still does. */
function keepOldBehaviour(node, saved) {
  const widgets = savedWidgets(node);
  const index = widgets.findIndex((widget) => widget.name === "wait_for_runs");
  if (saved.widgets_values?.length <= index) widgets[index].value = 1;
}

class ConvertPanel extends RunPanel {
  irrelevant = ["overwrite", "wait_for_runs"];

  constructor(node) {
    super(node);
    after(node, "onConfigure", (saved) => keepOldBehaviour(node, saved));
  }

  get calibrateNode() {
    return this.node.getInputNode(this.node.findInputSlot("calibration"));
  }

  /** The name that the linked Calibrate node has now, if there is such a node. */
  get recordingName() {
    return panelOf(this.calibrateNode) ? effectiveValues(this.calibrateNode).filename_prefix : undefined;
  }

  wiring() {
    return [super.wiring(), this.recordingName];
  }

  /** The calibration that came through the link last time, unless its Calibrate node has been given another name. */
  async linkedCalibration(values, run) {
    if (values.calibration !== undefined) return undefined;
    const name = run?.output?.panel?.[0].calibration ?? panelOf(this.calibrateNode)?.calibration;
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
      const { inputs } = prompt.output[run.id] ?? {};
      if (!inputs) throw new Error("The node is muted or bypassed.");
      if (facts.calibration) {
        inputs.calibration = values.calibration ?? facts.calibration.name; // A typed name stays as it was typed.
        delete inputs.after;
      }
      Object.assign(inputs, changes);
      await api.queuePrompt(0, prompt, { partialExecutionTargets: [run.id] });
      this.view({ refusal: null });
    } catch (error) {
      this.view({ refusal: String(error) });
    }
  }

  replaceButton(label) {
    return button(label, "Converts, and replaces the file.", () => this.convertOnce({ overwrite: true }));
  }

  outcome({ values, run, facts }) {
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
    if (result.state === "kept") return [warning([result.title]), this.replaceButton("Convert again")];
    return [
      line(result.title, "b.title"),
      ...result.lines.map((text) => line(text)),
      ...result.warnings.map(warning),
      el("details", {}, el("summary", {}, "How it is made"), result.record.map((text) => line(text))),
    ];
  }

  plan({ note, file, exists, patterns }) {
    return [
      note && line(note, "div.dim"),
      file && line(exists ? `${file} is already in the output folder.` : `Will write ${file}`),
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
      problem && line(problem, "div.notice.error"),
      outcome,
      this.viewState.refusal && line(this.viewState.refusal, "div.notice.error"),
      !result?.lines && this.plan(facts),
      facts.warnings.filter(([message]) => !said.includes(message)).map(warning),
      facts.calibration && el("div.row.lora", {}, calibrationLabel(facts.calibration)),
      values.calibration !== undefined && calibrationList(this, "calibration", "No calibration"),
    ];
  }
}

registerPanel("QuantLoaderConvert", (node) => new ConvertPanel(node));
