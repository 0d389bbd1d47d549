// Which node gets which panel, and what keeps each one up to date.

import { app } from "../../scripts/app.js";
import { notice, summary } from "./card.js";
import { el } from "./dom.js";
import { allNodes, effectiveValues, savedWidgets } from "./graph.js";
import { inspector } from "./inspector.js";
import { after, Panel } from "./panel.js";
import { fetchReport } from "./reports.js";

// A report depends on none of these, so it does not matter if another node computes them.
const IRRELEVANT = ["type", "list_layers", "base_precision", "load_device", "attention_mode", "rms_norm_function"];

/** The report on the file that the node's first widget names. */
class ReportPanel extends Panel {
  viewState = {};

  constructor(node, width, draw) {
    super(node, width);
    this.draw = draw;
    for (const widget of savedWidgets(node)) after(widget, "callback", () => this.refreshSoon());
  }

  async update(force) {
    const values = effectiveValues(this.node);
    const key = JSON.stringify(Object.entries(values));
    const changed = key !== this.key;
    if (!changed && !force) return;
    this.key = key;
    const request = (this.request = Symbol());

    const [file] = savedWidgets(this.node);
    if (!file.options.values?.length && !values[file.name]) return this.say("There is no model in this folder yet.");
    const computed = Object.keys(values).find((name) => values[name] === undefined && !IRRELEVANT.includes(name));
    if (computed) return this.say(`There is no preview, because ${computed} is set through a link.`);

    if (!this.content.firstChild) this.say("Reading the file…");
    else if (changed) this.content.ariaBusy = "true";
    const answer = await fetchReport(this.node.type, values);
    if (request !== this.request) return;
    const { error } = answer;
    this.show(answer, () => (error ? [notice("error", error.cause, error.remedy)] : this.draw(answer, this.viewState)));
  }
}

/** The text that the node sent when it last ran. */
class TextPanel extends Panel {
  constructor(node, width) {
    super(node, width);
    after(node, "onExecuted", (output) => {
      this.text = output?.text;
      this.refresh(false);
    });
  }

  update() {
    const { graph, id } = this.node;
    // A node is made anew after an undo or a change of tab, but ComfyUI keeps its outputs.
    const text = this.text ?? app.nodeOutputs[graph === app.rootGraph ? id : `${graph.id}:${id}`]?.text;
    if (text) this.show(text, () => text.map((each) => el("div.text", {}, each)));
    else this.say("The result will show here after a run.");
  }
}

const card = (node) => new ReportPanel(node, 380, summary);
const result = (node) => new TextPanel(node, 380);
const MAKERS = new Map([
  ["QuantLoaderModel", card],
  ["QuantLoaderWanVideoModel", card],
  ["QuantLoaderCheckpoint", card],
  ["QuantLoaderTextEncoder", card],
  ["QuantLoaderInspect", (node) => new ReportPanel(node, 620, inspector)],
  ["QuantLoaderConvert", result],
  ["QuantLoaderCompare", result],
]);

const panels = new WeakMap();

export const hasPanel = (node) => panels.has(node);

export function addPanel(node) {
  if (MAKERS.has(node.comfyClass)) panels.set(node, MAKERS.get(node.comfyClass)(node));
}

/** Without `force`, only the panels whose widgets have changed ask the server. */
export function refreshPanels(force) {
  for (const node of allNodes()) panels.get(node)?.refresh(force);
}
