// Reading the open workflow.

import { app } from "../../scripts/app.js";

export const allGraphs = () => [app.rootGraph, ...app.rootGraph.subgraphs.values()];

export const allNodes = () => allGraphs().flatMap((graph) => graph.nodes);

/** The nodes that stand for a subgraph. There is one for each copy of it. */
export const hostsOf = (graph) => allNodes().filter((host) => host.subgraph === graph);

/** What a prompt calls the node: "5", or "12:5" for each copy of the subgraph that it is in. */
export function promptIds(node) {
  if (node.graph === app.rootGraph) return [String(node.id)];
  return hostsOf(node.graph).flatMap(promptIds).map((host) => `${host}:${node.id}`);
}

export function linkInto(node, widget) {
  const input = node.inputs?.find((each) => each.widget?.name === widget.name);
  return input?.link == null ? null : node.graph.getLink(input.link);
}

/** What a widget will be when the workflow runs, or undefined if another node computes it. */
function effectiveValue(node, widget) {
  const link = linkInto(node, widget);
  if (!link) return widget.value;
  if (!link.originIsIoNode) {
    const origin = node.graph.getNodeById(link.origin_id);
    return origin?.type === "PrimitiveNode" ? origin.widgets?.[0]?.value : undefined;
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
