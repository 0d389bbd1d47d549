// Whether what feeds a node has changed since a run. Both sides are read in a workflow's saved form, because making a
// prompt has side effects: some nodes then upload a picture or draw a random word.

import { app } from "../../../scripts/app.js";

const CHANGES_ITSELF = ["randomize", "increment", "decrement"]; // These follow a seed that changes after each run.

/** The node and the slot behind each linked input. The root graph saves a link as an array, a subgraph as an object. */
function origins(graph, node) {
  const linked = (node.inputs ?? []).filter(({ link }) => link != null);
  return linked.map(({ name, link }) => {
    const found = graph.links.find((each) => (each.id ?? each[0]) === link) ?? [];
    return { name, id: String(found.origin_id ?? found[1]), slot: found.origin_slot ?? found[2] };
  });
}

function steadyValues({ widgets_values: values }) {
  return Array.isArray(values) ? values.filter((_, at) => !CHANGES_ITSELF.includes(values[at + 1])) : values;
}

function describe(workflow, graph, node, withValues) {
  const subgraph = workflow.definitions?.subgraphs?.find(({ id }) => id === node.type);
  const inner = subgraph?.nodes.toSorted((one, other) => String(one.id).localeCompare(other.id));
  return [
    node.type,
    node.mode ?? 0,
    origins(graph, node),
    withValues && steadyValues(node),
    inner?.map((each) => describe(workflow, subgraph, each, withValues)),
  ];
}

/** Those nodes and all that they are linked from, bypassed ones too. A subgraph counts as a whole. */
function feeding(workflow, promptIds, withValues) {
  const ids = new Set(promptIds.map((id) => id.split(":")[0]));
  const described = [];
  for (const id of ids) {
    const node = workflow.nodes.find((each) => String(each.id) === id);
    described.push(node && describe(workflow, workflow, node, withValues));
    if (node) for (const origin of origins(workflow, node)) ids.add(origin.id);
  }
  return JSON.stringify(described);
}

function differs(run, withValues) {
  if (!run?.workflow?.nodes) return false;
  const [then, now] = [run.workflow, app.rootGraph.serialize()].map((each) => feeding(each, run.upstream, withValues));
  return then !== now;
}

/** A link, or a node that was bypassed, muted, added or removed. */
export const wiringChanged = (run) => differs(run, false);

/** That, or the value of any widget on the way. */
export const inputsChanged = (run) => differs(run, true);
