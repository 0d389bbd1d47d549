// Reading the open workflow.

import { app } from "../../scripts/app.js";

export const allGraphs = () => [app.rootGraph, ...app.rootGraph.subgraphs.values()];

export const allNodes = () => allGraphs().flatMap((graph) => graph.nodes);

/** What a widget will be when the workflow runs, or undefined if another node computes it. */
function effectiveValue(node, widget) {
  const input = node.inputs?.find((each) => each.widget?.name === widget.name);
  const link = input?.link == null ? null : node.graph.getLink(input.link);
  if (!link) return widget.value;
  if (!link.originIsIoNode) {
    const origin = node.graph.getNodeById(link.origin_id);
    return origin?.type === "PrimitiveNode" ? origin.widgets?.[0]?.value : undefined;
  }
  // The widget is shown on the subgraph's own node, and its value lives there.
  const values = allNodes()
    .filter((host) => host.subgraph === node.graph)
    .map((host) => {
      const promoted = host.getWidgetFromSlot(host.inputs[link.origin_slot]);
      return promoted ? effectiveValue(host, promoted) : widget.value;
    });
  return new Set(values).size === 1 ? values[0] : undefined;
}

export const savedWidgets = (node) => (node.widgets ?? []).filter((widget) => widget.serialize !== false);

export const effectiveValues = (node) =>
  Object.fromEntries(savedWidgets(node).map((widget) => [widget.name, effectiveValue(node, widget)]));
