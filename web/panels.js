// Which node gets which panel. ComfyUI imports every script of this folder, so each registers its own.

import { allNodes } from "./graph.js";

const makers = new Map();
const panels = new WeakMap();

/** `make(node)` gives the `Panel` for each node of this type. */
export const registerPanel = (type, make) => makers.set(type, make);

export const panelOf = (node) => panels.get(node);

export const hasPanel = (node) => panels.has(node);

export function addPanel(node) {
  if (makers.has(node.comfyClass)) panels.set(node, makers.get(node.comfyClass)(node));
}

/** Without `force`, only the panels whose widgets have changed ask the server. */
export function refreshPanels(force) {
  for (const node of allNodes()) panels.get(node)?.refresh(force);
}
