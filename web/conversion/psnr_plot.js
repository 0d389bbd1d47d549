// PSNR by frame, as columns that the pointer or the arrow keys pick from.

import { el } from "../dom.js";

const STEP_DB = 5;

/** `psnr` has null for an identical frame. Returns the plot, and a function that marks a frame in it. */
export function psnrPlot(psnr, onPick) {
  const finite = psnr.filter((value) => value !== null);
  const low = STEP_DB * (Math.ceil(Math.min(...finite) / STEP_DB) - 1);
  const high = STEP_DB * (Math.floor(Math.max(...finite) / STEP_DB) + 1);
  let marked = 0;

  const columns = psnr.map((value, frame) => {
    const bar = el(value === null ? "span.identical" : "span");
    bar.style.height = `${(100 * ((value ?? high) - low)) / (high - low)}%`;
    return el("div.column", { onpointerenter: () => onPick(frame), onpointerdown: () => onPick(frame) }, bar);
  });
  const onkeydown = (event) => {
    const step = { ArrowLeft: -1, ArrowRight: 1 }[event.key];
    if (!step) return;
    event.stopPropagation();
    onPick(Math.min(Math.max(marked + step, 0), psnr.length - 1));
  };
  const axis = el("div.axis.dim", {}, el("span", {}, `${high} dB`), el("span", {}, `${low} dB`));
  const area = el("div.columns", { tabIndex: 0, ariaLabel: "PSNR by frame", onkeydown }, columns);

  function mark(frame) {
    columns[marked].classList.remove("ql-marked");
    columns[(marked = frame)].classList.add("ql-marked");
  }
  return [el("div.plot", {}, axis, area), mark];
}
