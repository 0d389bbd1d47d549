// The inspector's map of blocks by layer, and its table.

import { coloured, counted, el, sizeText } from "./dom.js";
import { summary } from "./summary.js";

// A language model with experts has tens of thousands of layers, which would freeze the canvas.
const MOST_CELLS = 4000;
const MOST_ROWS = 500;

const COLUMNS = { Layer: "th", Shape: "th.number", Format: "th", Type: "th", Size: "th.number", Kernel: "th" };
const IN_BLOCK = /^(.+?)\.(\d+)\.(.+)$/;
const byName = new Intl.Collator("en", { numeric: true }).compare;
const shapeText = (layer) => layer.shape.join("×");
const kindText = (layer) => `${layer.format} ${layer.dtype}`.trim();
const searchable = (text) => text.toLowerCase().replaceAll("×", "x");

/** Sorts `blocks.3.ffn.0` into the stack "blocks", at column "3" and row "ffn.0". */
function arrange(layers) {
  const stacks = new Map();
  const outside = [];
  for (const layer of layers) {
    const [, stack, column, row] = IN_BLOCK.exec(layer.name) ?? [];
    if (stack === undefined) outside.push(layer);
    else if (stacks.has(stack)) stacks.get(stack).push({ layer, column, row });
    else stacks.set(stack, [{ layer, column, row }]);
  }
  return { stacks, outside };
}

function placed(element, row, column) {
  element.style.gridArea = `${row} / ${column}`;
  return element;
}

function stackGrid(name, places, cell) {
  const axis = (key) => new Map([...new Set(places.map((each) => each[key]))].sort(byName).map((each, at) => [each, at]));
  const [rows, columns] = [axis("row"), axis("column")];
  const step = 5 * Math.ceil(columns.size / 60);
  const ticks = [...columns].filter(([, at]) => at % step === 0);
  const grid = el(
    "div.stack",
    {},
    placed(el("b.label", { title: name }, name), 1, 1),
    ticks.map(([column, at]) => placed(el("span.tick", {}, column), 1, at + 2)),
    [...rows].map(([row, at]) => placed(el("span.label.dim", { title: row }, row), at + 2, 1)),
    places.map(({ layer, row, column }) => placed(cell(layer), rows.get(row) + 2, columns.get(column) + 2)),
  );
  grid.style.setProperty("--columns", columns.size);
  return grid;
}

function blockMap(layers, cell) {
  const { stacks, outside } = arrange(layers.slice(0, MOST_CELLS));
  return el(
    "div.map",
    {},
    [...stacks].map(([name, places]) => stackGrid(name, places, cell)),
    outside.length > 0 && el("div.outside", {}, el("b.label", {}, "other"), el("div", {}, outside.map(cell))),
    layers.length > MOST_CELLS && el("div.dim", {}, `The map shows the first ${MOST_CELLS} layers.`),
  );
}

const tableRow = (layer) =>
  el(
    "tr",
    { title: [layer.name, layer.reason].filter(Boolean).join("\n") },
    el("td", {}, layer.name),
    el("td.number", {}, shapeText(layer)),
    el("td", {}, coloured("i", layer.format), layer.format),
    el("td", {}, layer.dtype),
    el("td.number", {}, sizeText(layer.nbytes)),
    el(layer.fallback ? "td.slow" : "td", {}, layer.kernel),
  );

const folded = (title, lines) => lines.length > 0 && el("details", {}, el("summary", {}, title), lines);

/** How many layers store each type of value: "12 e4m3, 3 bf16". */
function typeCounts(layers) {
  const counts = new Map();
  for (const { dtype } of layers.filter((layer) => layer.dtype)) counts.set(dtype, (counts.get(dtype) ?? 0) + 1);
  return [...counts].map(([dtype, count]) => `${count} ${dtype}`).join(", ");
}

/** `state.filter` outlives the elements, which are made anew for each report. */
export function inspector(answer, state) {
  const layers = answer.report.layers.toSorted((one, other) => byName(one.name, other.name));
  const { provenance } = answer.report;
  const cells = new Map();
  const body = el("tbody");
  const count = el("span.dim.count");
  const filter = el("input.grow", {
    type: "search",
    value: state.filter ?? "",
    placeholder: "Filter by name, shape, format, type or kernel",
    ariaLabel: "Filter layers",
    oninput: () => show(filter.value),
  });

  function show(text) {
    filter.value = state.filter = text;
    const words = searchable(text).split(/\s+/).filter(Boolean);
    const hasWords = (layer) => {
      const line = searchable(`${layer.name} ${shapeText(layer)} ${kindText(layer)} ${layer.kernel}`);
      return words.every((word) => line.includes(word));
    };
    // A whole name means that layer alone, though it may be a part of others': "vace_blocks.0.q" holds "blocks.0.q".
    const named = layers.filter((layer) => layer.name === text);
    const matches = named.length ? named : layers.filter(hasWords);
    const matched = new Set(matches);
    for (const [layer, element] of cells) element.classList.toggle("ql-faded", !matched.has(layer));
    body.replaceChildren(...matches.slice(0, MOST_ROWS).map(tableRow));
    body.closest(".ql-table")?.scrollTo(0, 0);
    const shown = matches.length > MOST_ROWS ? `, first ${MOST_ROWS} listed` : "";
    count.textContent = `${words.length ? `${matches.length} of ` : ""}${counted(layers.length, "layer")}${shown}`;
  }

  function cell(layer) {
    const title = `${layer.name}\n${shapeText(layer)}, ${kindText(layer)}\n${layer.kernel}`;
    const onclick = () => show(filter.value === layer.name ? "" : layer.name);
    cells.set(layer, coloured("span.cell", layer.format, { title, onclick }));
    return cells.get(layer);
  }

  const map = blockMap(layers, cell);
  show(filter.value);
  const headings = Object.entries(COLUMNS).map(([title, tag]) => el(tag, {}, title));
  return [
    ...summary(answer),
    el("div.types.dim", {}, `Layers by type: ${typeCounts(layers)}`),
    provenance && el("div.provenance.text", {}, provenance.lines.join("\n")),
    map,
    el("div.row", {}, filter, count),
    el("div.table", {}, el("table", {}, el("thead", {}, el("tr", {}, headings)), body)),
    folded("Why it is read this way", answer.report.evidence.map((sentence) => el("p", {}, sentence))),
    folded("Metadata", answer.metadata.map(([key, value]) => el("p", {}, el("b", {}, key), ` ${value}`))),
  ].filter(Boolean);
}
