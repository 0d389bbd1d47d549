// The summary of a report: the whole of a loader's panel, and the top of the inspector.

import { coloured, counted, el, line, notice, sizeText } from "./dom.js";

export const UNQUANTIZED = "unquantized";

const MOST_WARNINGS = 3;

/** Who wrote the file, unless the node has changed its format. */
function origin(report) {
  const formats = [...new Set(report.groups.map(({ format }) => format))].filter((format) => format !== UNQUANTIZED);
  if (!report.quantized_on_load || !formats.length) return report.producer;
  return `${formats.join(" + ")}, quantized on load`;
}

function heading({ report, loaded }) {
  const stage = loaded
    ? { textContent: `Last run · ${report.device}`, title: "The model as this node's last run used it, LoRAs included." }
    : { textContent: `Preview · ${report.device}`, title: "Read from the file's header. Nothing has been loaded." };
  const title = [`The file: ${report.producer}`, ...report.evidence].join("\n");
  const badge = el(loaded ? "span.stage.loaded" : "span.stage", stage);
  return el("div.row", {}, el("b.grow", { title }, origin(report)), badge);
}

/** The track stands for the model in BF16, so its empty part is what quantizing saves. */
function sizeBar(report) {
  const bytes = new Map();
  for (const group of report.groups) {
    if (group.format !== UNQUANTIZED) bytes.set(group.format, (bytes.get(group.format) ?? 0) + group.nbytes);
  }
  // Biases and norms belong to no group.
  bytes.set(UNQUANTIZED, Math.max(0, report.loaded_bytes - [...bytes.values()].reduce((sum, each) => sum + each, 0)));
  const whole = Math.max(report.bf16_bytes, report.loaded_bytes, 1);
  const segments = [...bytes].filter(([, size]) => size).map(([format, size]) => {
    const segment = coloured("span", format, { title: `${format}: ${sizeText(size)}` });
    segment.style.width = `${(100 * size) / whole}%`;
    return segment;
  });
  const share = report.bf16_bytes > 0 && ` · ${Math.round((100 * report.loaded_bytes) / report.bf16_bytes)}% of BF16`;
  const title = `In memory. The file is ${sizeText(report.file_bytes)}; BF16 would be ${sizeText(report.bf16_bytes)}.`;
  return el("div.row", {}, el("div.bar", {}, segments), el("span.size", { title }, sizeText(report.loaded_bytes), share));
}

function whyLargerThanBf16({ report, loaded }) {
  if (report.loaded_bytes < 1.1 * report.bf16_bytes) return undefined;
  if (loaded && report.loaded_bytes > 1.1 * report.file_bytes) {
    return `ComfyUI runs this model in 32 bits on ${report.device}, so it takes more memory than its file.`;
  }
  return "The file holds 32-bit weights, which take twice the memory of BF16.";
}

function groupRow(group) {
  const title = [`${counted(group.layers, "layer")}, ${sizeText(group.nbytes)}`, group.reason, group.remedy];
  return el(
    "div.group",
    { title: title.filter(Boolean).join("\n") },
    coloured("i", group.format),
    el("span", {}, group.format),
    el("span.dim.number", {}, `×${group.layers}`),
    el(group.fallback ? "span.slow" : "span.dim", {}, group.kernel),
  );
}

/** One notice for each reason that layers miss their fastest kernel. */
function fallbacks(groups) {
  const formats = new Map();
  for (const { format, reason, remedy } of groups.filter((group) => group.fallback)) {
    const key = JSON.stringify([reason, remedy]);
    formats.set(key, new Set([...(formats.get(key) ?? []), format]));
  }
  return [...formats].map(([key, names]) => {
    const [reason, remedy] = JSON.parse(key);
    return notice("warning", `Slower than it could be (${[...names].join(", ")}): ${reason}.`, remedy);
  });
}

export function summary(answer) {
  const { report } = answer;
  const warnings = report.warnings.map(({ message, remedy }) => notice("warning", message, remedy));
  const rest = warnings.splice(MOST_WARNINGS);
  const notes = [whyLargerThanBf16(answer), ...answer.notes].filter(Boolean);
  return [
    heading(answer),
    sizeBar(report),
    el("div.groups", {}, report.groups.map(groupRow)),
    ...Object.entries(report.loras).map(([how, count]) =>
      el("div.lora", {}, el("b", {}, "LoRA "), `on ${counted(count, "layer")}: ${how}`),
    ),
    ...notes.map((text) => line(text, "div.dim")),
    ...fallbacks(report.groups),
    ...warnings,
    ...(rest.length ? [el("details", {}, el("summary", {}, `${rest.length} more`), rest)] : []),
  ];
}
