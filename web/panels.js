// Puts a card or the inspector on a node, and keeps it in step with the node's widgets.

import { app } from "../../scripts/app.js";
import { notice, summary } from "./card.js";
import { el } from "./dom.js";
import { allNodes, effectiveValues, savedWidgets } from "./graph.js";
import { inspector } from "./inspector.js";
import { fetchReport } from "./reports.js";

const CARD = { draw: summary, width: 380 };
const KINDS = new Map([
  ["QuantLoaderModel", CARD],
  ["QuantLoaderWanVideoModel", CARD],
  ["QuantLoaderCheckpoint", CARD],
  ["QuantLoaderTextEncoder", CARD],
  ["QuantLoaderInspect", { draw: inspector, width: 620 }],
]);
// A report depends on none of these, so it does not matter if another node computes them.
const IRRELEVANT = ["type", "list_layers", "base_precision", "load_device", "attention_mode", "rms_norm_function"];
const MARGIN = 8;
const FIRST_HEIGHT = 28;

const panels = new WeakMap();

function after(owner, method, action) {
  const original = owner[method];
  owner[method] = function (...values) {
    const result = original?.apply(this, values);
    action(...values);
    return result;
  };
}

class Panel {
  height = FIRST_HEIGHT;
  viewState = {};

  constructor(node, { draw, width }) {
    Object.assign(this, { node, draw });
    this.content = el("div.panel", { tabIndex: -1, onwheel: (event) => this.passWheel(event) });
    this.content.dataset.captureWheel = "true"; // The Vue renderer then lets the table scroll once it has the focus.
    this.observer = new ResizeObserver(() => this.fit());

    const height = () => this.height + 2 * MARGIN;
    const options = { margin: MARGIN, getMinHeight: height, getMaxHeight: height, serialize: false };
    // The option keeps the widget out of prompts, and the property keeps it out of workflows.
    node.addDOMWidget("quantloader_report", "quantloader", el("div", {}, this.content), options).serialize = false;
    node.setSize([Math.max(node.size[0], width), node.computeSize()[1]]);

    // The height follows the report. Saving it would mark the workflow as changed, and add a step to undo.
    let savedHeight = node.size[1];
    after(node, "onSerialize", (saved) => (saved.size = [saved.size[0], savedHeight]));
    after(node, "onConfigure", (saved) => (savedHeight = saved.size?.[1] ?? savedHeight));
    after(node, "onAdded", () => this.start());
    after(node, "onRemoved", () => this.observer.disconnect());
    for (const widget of savedWidgets(node)) after(widget, "callback", () => this.refreshSoon());
  }

  start() {
    this.started = true;
    this.observer.observe(this.content);
    this.refreshSoon();
  }

  /** A node gets its saved values and its links only after it has been added. */
  refreshSoon() {
    setTimeout(() => this.refresh());
  }

  async refresh(force = false) {
    if (!this.node.graph) return;
    // ComfyUI's node replacement skips onAdded, without which the classic canvas shows no DOM widget.
    if (!this.started) this.node.onAdded(this.node.graph);

    const values = effectiveValues(this.node);
    const key = JSON.stringify(Object.entries(values));
    const changed = key !== this.key;
    if (!changed && !force) return;
    this.key = key;
    const request = (this.request = Symbol());

    const computed = Object.keys(values).find((name) => values[name] === undefined && !IRRELEVANT.includes(name));
    const [file] = savedWidgets(this.node);
    if (!file.options.values?.length && !values[file.name]) return this.say("There is no model in this node's folder yet.");
    if (computed) return this.say(`${computed} is set through a link, so the report is in ComfyUI's log after a run.`);

    if (!this.content.firstChild) this.say("Reading the file…");
    if (changed) this.content.ariaBusy = "true";
    const answer = await fetchReport(this.node.type, values);
    if (request === this.request) this.show(answer);
  }

  say(text) {
    this.show({ text });
  }

  show(answer) {
    this.content.ariaBusy = "false";
    const shown = JSON.stringify(answer);
    if (shown === this.shown) return; // Keeps the focus and the scroll position.
    this.shown = shown;
    if (answer.report) this.content.replaceChildren(...this.draw(answer, this.viewState));
    else if (answer.error) this.content.replaceChildren(notice("error", answer.error.cause, answer.error.remedy));
    else this.content.replaceChildren(el("div.dim", {}, answer.text));
  }

  fit() {
    if (!this.content.offsetHeight || !this.node.graph) return; // It is hidden, or zoomed out.
    this.height = this.content.offsetHeight;
    this.node.setSize([this.node.size[0], this.node.computeSize()[1]]);
    this.node.setDirtyCanvas(true, true);
  }

  /** The classic canvas lies under the panel, so it would not zoom while the pointer is on it. */
  passWheel(event) {
    const scroller = event.target.closest(".ql-table, .ql-map, .ql-panel details");
    if (LiteGraph.vueNodesMode || (!event.ctrlKey && scroller?.scrollHeight > scroller?.clientHeight)) return;
    event.preventDefault();
    app.canvas.canvas.dispatchEvent(new WheelEvent("wheel", event));
  }
}

export function addPanel(node) {
  const kind = KINDS.get(node.comfyClass);
  if (kind) panels.set(node, new Panel(node, kind));
}

/** Without `force`, only the panels whose widgets have changed ask the server. */
export function refreshPanels(force) {
  for (const node of allNodes()) panels.get(node)?.refresh(force);
}
