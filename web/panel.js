// A box at the foot of a node, as tall as what it holds, in either renderer. It is never saved.

import { app } from "../../scripts/app.js";
import { el } from "./dom.js";
import { allNodes, savedWidgets } from "./graph.js";

const MARGIN = 8;
const FIRST_HEIGHT = 28;

export const PACK_PROPERTIES = ["cnr_id", "aux_id", "ver"]; // They name the pack that a node came from.

/** Runs `action` after one of a node's or a widget's callbacks, which other extensions may use too. */
export function after(owner, method, action) {
  const original = owner[method];
  owner[method] = function (...values) {
    const result = original?.apply(this, values);
    action(...values);
    return result;
  };
}

/** A subclass fills `content` in its `update(force)`. Without `force`, it asks the server only if it has changed. */
export class Panel {
  height = FIRST_HEIGHT;

  constructor(node, width) {
    this.node = node;
    this.width = width;
    this.content = el("div.panel", {
      tabIndex: -1,
      onwheel: (event) => this.passWheel(event),
      oncontextmenu: (event) => this.passRightClick(event),
    });
    this.content.dataset.captureWheel = "true"; // The Vue renderer then lets it scroll once it has the focus.
    this.observer = new ResizeObserver(() => this.fit());

    const height = () => this.height + 2 * MARGIN;
    const options = { margin: MARGIN, getMinHeight: height, getMaxHeight: height, hideOnZoom: false, serialize: false };
    // The option keeps the widget out of prompts, and the property keeps it out of workflows.
    node.addDOMWidget("quantloader_report", "quantloader", el("div", {}, this.content), options).serialize = false;
    node.setSize([Math.max(node.size[0], width), node.computeSize()[1]]);

    // The height follows the report. Saving it would mark the workflow as changed, and add a step to undo.
    let savedHeight = node.size[1];
    after(node, "onSerialize", (saved) => (saved.size = [saved.size[0], savedHeight]));
    after(node, "onConfigure", (saved) => (savedHeight = saved.size?.[1] ?? savedHeight));
    for (const widget of savedWidgets(node)) after(widget, "callback", () => this.refreshSoon());
    after(node, "onAdded", () => this.start());
    after(node, "onRemoved", () => this.observer.disconnect());
  }

  start() {
    this.started = true;
    this.observer.observe(this.content);
    this.refreshSoon();
  }

  /** A node gets its saved values and its links only after it has been added. */
  refreshSoon() {
    setTimeout(() => this.refresh(false));
  }

  /** Newer front ends keep the nodes of the other tabs alive. */
  get isInOpenWorkflow() {
    return allNodes().includes(this.node);
  }

  refresh(force) {
    if (!this.isInOpenWorkflow) return;
    if (!this.started) this.finishReplacement();
    this.update(force);
  }

  /** ComfyUI's node replacement keeps the old node's width and pack. It also skips onAdded, which shows DOM widgets. */
  finishReplacement() {
    const { node } = this;
    for (const name of PACK_PROPERTIES) delete node.properties[name];
    node.setSize([Math.max(node.size[0], this.width), node.size[1]]);
    node.onAdded(node.graph);
  }

  /** Draws only if `data` is new, which keeps the focus, the selection and the scroll position. */
  show(data, draw) {
    this.content.ariaBusy = "false";
    const shown = JSON.stringify(data);
    if (shown !== this.shown) this.content.replaceChildren(...draw());
    this.shown = shown;
  }

  say(text) {
    this.show(text, () => [el("div.dim", {}, text)]);
  }

  fit() {
    if (!this.content.offsetHeight || !this.node.graph) return; // It is hidden.
    this.height = this.content.offsetHeight;
    // Nodes 2.0 grows a node to its content, while computeSize() also counts the advanced widgets that it hides.
    const height = LiteGraph.vueNodesMode ? 1 : this.node.computeSize()[1];
    this.node.setSize([this.node.size[0], height]);
    this.node.setDirtyCanvas(true, true);
  }

  /** Opens the node's menu, except where the browser's own is wanted, to copy or to paste. */
  passRightClick(event) {
    const selection = getSelection();
    const hasSelection = !selection.isCollapsed && this.content.contains(selection.anchorNode);
    if (hasSelection || event.target.matches("input")) return event.stopPropagation();
    if (LiteGraph.vueNodesMode) return; // The event reaches the node by itself.
    event.preventDefault();
    app.canvas.adjustMouseEvent(event);
    app.canvas.processSelect(this.node, event, true);
    app.canvas.processContextMenu(this.node, event);
  }

  /** The classic canvas lies under the panel, so it would not zoom while the pointer is on it. */
  passWheel(event) {
    const scroller = event.target.closest(".ql-table, .ql-map, .ql-text, .ql-panel details");
    if (LiteGraph.vueNodesMode || (!event.ctrlKey && scroller?.scrollHeight > scroller?.clientHeight)) return;
    event.preventDefault();
    app.canvas.canvas.dispatchEvent(new WheelEvent("wheel", event));
  }
}

const makers = new Map();
const panels = new WeakMap();

/** `make(node)` gives the `Panel` for each node of this type. Each script registers its own. */
export const registerPanel = (type, make) => makers.set(type, make);

export const panelOf = (node) => panels.get(node);

export const hasPanel = (node) => panels.has(node);

export function addPanel(node) {
  if (makers.has(node.comfyClass)) panels.set(node, makers.get(node.comfyClass)(node));
}

export function refreshPanels(force) {
  for (const node of allNodes()) panels.get(node)?.refresh(force);
}
