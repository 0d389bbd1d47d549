// Replaces loaders by editing the workflow in its saved form. Node and link ids stay as they are, and with them
// everything that refers to one: reroutes, groups, a subgraph's inputs and its promoted widgets.

import { app } from "../../scripts/app.js";
import { counted } from "./dom.js";
import { allGraphs, allNodes, promptIds, savedWidgets } from "./graph.js";
import { makeRoomForPanels } from "./overlaps.js";
import { PACK_PROPERTIES } from "./panel.js";
import { newName, planSwap, refuseIfShared, RULES } from "./swap_rules.js";

// A node whose pack is not installed has no widgets to read.
export const canSwap = (node) => RULES.has(node.type) && node.type in LiteGraph.registered_node_types;

export const swappableNodes = () => allNodes().filter(canSwap);

const asJson = (item) => JSON.parse(JSON.stringify(item.serialize()));

function moveLinks(savedGraph, nodeId, newSlot) {
  for (const link of [...(savedGraph.links ?? []), ...(savedGraph.floatingLinks ?? [])]) {
    // The root graph saves a link as an array, and a subgraph as an object.
    const [target, slot] = Array.isArray(link) ? [3, 4] : ["target_id", "target_slot"];
    if (String(link[target]) === String(nodeId)) link[slot] = newSlot(link[slot]);
  }
}

function rewrite(workflow, { node, rule, replacement, settings }) {
  const savedGraph = workflow.definitions?.subgraphs?.find(({ id }) => id === node.graph.id) ?? workflow;
  const saved = savedGraph.nodes.find(({ id }) => String(id) === String(node.id));

  const values = Object.fromEntries(savedWidgets(node).map(({ name, value }) => [newName(rule, name), value]));
  for (const widget of savedWidgets(replacement)) {
    widget.value = settings[widget.name] ?? values[widget.name] ?? widget.value;
  }
  const fresh = asJson(replacement);

  const oldInputs = saved.inputs ?? [];
  const slots = oldInputs.map(({ name }) => fresh.inputs.findIndex((input) => input.name === newName(rule, name)));
  for (const [at, { link, label }] of oldInputs.entries()) {
    if (slots[at] >= 0) Object.assign(fresh.inputs[slots[at]], { link }, label && { label });
  }
  moveLinks(savedGraph, node.id, (slot) => Math.max(slots[slot], 0));

  const properties = { ...saved.properties };
  for (const name of PACK_PROPERTIES) delete properties[name];
  if (fresh.widgets_values_named) saved.widgets_values_named = fresh.widgets_values_named;
  Object.assign(saved, {
    type: fresh.type,
    inputs: fresh.inputs,
    widgets_values: fresh.widgets_values,
    size: [Math.max(saved.size[0], fresh.size[0]), fresh.size[1]],
    properties: { ...properties, ...fresh.properties },
  });
}

/** A `weight_dtype` that a subgraph shows on its own node becomes `quantize` there. */
function showQuantizeInstead({ exposed, settings }) {
  for (const { graph, input } of exposed.inputs) graph.renameInput(input, "quantize");
  for (const widget of exposed.widgets) widget.value = settings.quantize;
}

/** The front end knows a failed node by its id, which the new one keeps. It has no public way to clear a failure. */
function forgetFailures(nodes) {
  const ids = nodes.flatMap(promptIds);
  const errors = app.extensionManager._p?._s.get("executionError");
  if (ids.includes(String(app.lastExecutionError?.node_id))) errors?.recordExecutionError?.(null);
  const refused = Object.entries(app.lastNodeErrors ?? {});
  const others = refused.filter(([id]) => !ids.includes(id));
  if (others.length < refused.length) errors?.recordNodeErrors?.(Object.fromEntries(others));
}

/** Loads the edited workflow as Redo would, so that one Undo brings the old one back and the view stays put. */
async function apply(plans) {
  const history = app.extensionManager.workflow.activeWorkflow.changeTracker;
  history.captureCanvasState();
  const places = plans.map(({ node }) => ({ graphId: node.graph.id, id: node.id, size: [...node.size] }));
  for (const plan of plans.filter(({ exposed }) => exposed)) showQuantizeInstead(plan);
  forgetFailures(plans.map(({ node }) => node));
  const workflow = asJson(app.rootGraph);
  for (const plan of plans) rewrite(workflow, plan);
  history.redoQueue.splice(0, Infinity, workflow);
  await history.redo();
  const loadedNode = ({ graphId, id }) => allGraphs().find((graph) => graph.id === graphId).getNodeById(id);
  makeRoomForPanels(new Map(places.map((place) => [loadedNode(place), place.size])));
  history.activeState = asJson(app.rootGraph); // Neither that nor the tidying of a loaded workflow is a second step.
}

function tell(severity, summary, lines = []) {
  app.extensionManager.toast.add({ severity, summary, detail: lines.join("\n"), life: lines.length ? 15000 : 4000 });
}

export async function swap(nodes) {
  if (!nodes.length) return tell("info", "This workflow has no loader to replace");
  const opened = app.extensionManager.workflow.activeWorkflow;
  const planned = await Promise.all(nodes.map(planSwap));
  // While the server was answering, the user may have deleted a node or opened another workflow.
  if (opened !== app.extensionManager.workflow.activeWorkflow) return;
  const present = new Set(allNodes());
  const plans = planned.filter(({ node }) => present.has(node)).map(refuseIfShared);

  const lines = (field) => plans.filter((plan) => plan[field]).map((plan) => `${plan.node.title}: ${plan[field]}`);
  const [remarks, refusals] = [lines("remark"), lines("refused")];
  const accepted = plans.filter((plan) => !plan.refused);
  if (accepted.length) {
    await apply(accepted);
    tell("success", `Replaced ${counted(accepted.length, "loader")}`, remarks);
  }
  if (refusals.length) tell("warn", `${counted(refusals.length, "loader")} cannot be replaced`, refusals);
}
