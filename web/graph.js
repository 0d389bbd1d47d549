// Reading the open workflow.

import { app } from "../../scripts/app.js";

const [MUTED, BYPASSED] = [2, 4]; // A node's modes.

export const allGraphs = () => [app.rootGraph, ...app.rootGraph.subgraphs.values()];

export const allNodes = () => allGraphs().flatMap((graph) => graph.nodes);

/** The nodes that stand for a subgraph. There is one for each copy of it. */
export const hostsOf = (graph) => allNodes().filter((host) => host.subgraph === graph);

/** What a prompt calls the node: "5", or "12:5" for each copy of the subgraph that it is in. */
export function promptIds(node) {
  if (node.graph === app.rootGraph) return [String(node.id)];
  return hostsOf(node.graph).flatMap(promptIds).map((host) => `${host}:${node.id}`);
}

/** Which node a panel is on, for the server. */
export const placeOf = (node) => ({ workflow: app.rootGraph.id, ids: promptIds(node) });

export function linkInto(node, widget) {
  const input = node.inputs?.find((each) => each.widget?.name === widget.name);
  return input?.link == null ? null : node.graph.getLink(input.link);
}

/** The node that a link comes from, through any Reroute nodes. Undefined if the prompt will not have that link. */
export function activeOrigin(node, link) {
  const origin = link && node.graph.getNodeById(link.origin_id);
  if (!origin || origin.mode === MUTED) return undefined;
  if (origin.type !== "Reroute" && origin.mode !== BYPASSED) return origin;
  const passedOn = origin.inputs.find((input) => input.link != null && [link.type, "*"].includes(input.type));
  if (!passedOn) return undefined;
  const further = node.graph.getLink(passedOn.link);
  return further.originIsIoNode ? origin : activeOrigin(origin, further);
}

/** What a widget will be when the workflow runs, or undefined if another node computes it. */
function effectiveValue(node, widget) {
  const link = linkInto(node, widget);
  if (!link?.originIsIoNode) {
    const origin = activeOrigin(node, link);
    if (!origin) return widget.value;
    return origin.type === "PrimitiveNode" ? origin.widgets?.[0]?.value : undefined;
  }
  // The widget is shown on the subgraph's own node, and its value lives there.
  const values = hostsOf(node.graph).map((host) => {
    const promoted = host.getWidgetFromSlot(host.inputs[link.origin_slot]);
    return promoted ? effectiveValue(host, promoted) : widget.value;
  });
  if (!values.length) return widget.value; // No node uses this subgraph.
  return new Set(values).size === 1 ? values[0] : undefined;
}

export const savedWidgets = (node) => (node.widgets ?? []).filter((widget) => widget.serialize !== false);

export const effectiveValues = (node) =>
  Object.fromEntries(savedWidgets(node).map((widget) => [widget.name, effectiveValue(node, widget)]));
