// A `weight_dtype` that a subgraph shows on its own node. After a swap it shows `quantize` there.

import { hostsOf, linkInto } from "./graph.js";

/**
 * The subgraph inputs that lead to the node's widget, from the innermost out, and the widgets that hold its value.
 * Null if no subgraph shows it, or if a link feeds it from outside.
 */
export function exposure(node, name) {
  const widget = node.widgets?.find((each) => each.name === name);
  const link = widget && linkInto(node, widget);
  if (!link?.originIsIoNode) return null;
  const found = { inputs: [{ graph: node.graph, input: node.graph.inputs[link.origin_slot] }], widgets: [] };
  for (const host of hostsOf(node.graph)) {
    const promoted = host.getWidgetFromSlot(host.inputs[link.origin_slot]);
    if (!promoted) continue;
    found.widgets.push(promoted);
    if (!linkInto(host, promoted)) continue;
    const outer = exposure(host, promoted.name);
    if (!outer) return null;
    found.inputs.push(...outer.inputs);
    found.widgets.push(...outer.widgets);
  }
  return found;
}

/** An input can change its meaning only if all that it feeds is being replaced, and comes to the same `quantize`. */
export function refuseIfShared(plan, _, plans) {
  if (!plan.exposed) return plan;
  const [innermost, ...outer] = plan.exposed.inputs.map(({ input }) => input);
  const alike = plans.filter(
    (other) => other.exposed?.inputs[0].input === innermost && other.settings.quantize === plan.settings.quantize,
  );
  if (alike.length === innermost.linkIds.length && outer.every(({ linkIds }) => linkIds.length === 1)) return plan;
  const refused = `Its subgraph's ${plan.rule.cast} also feeds a node that would not follow. Disconnect it first.`;
  return { node: plan.node, refused };
}

export function showQuantizeInstead({ exposed, settings }) {
  for (const { graph, input } of exposed.inputs) graph.renameInput(input, "quantize");
  for (const widget of exposed.widgets) widget.value = settings.quantize;
}
