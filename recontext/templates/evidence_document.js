"use strict";
// The document pane: shading, scrolling, and the cursor that reads a value. view.py concatenates the three scripts.
// All text enters the page as text nodes. Offsets are in UTF-16 code units.
const SHADE_LEVELS = 9;
const SHADE_DECADES = 3; // Shades are spread evenly over this many powers of ten below the peak.

const getElement = (id) => document.getElementById(id);
const data = JSON.parse(getElement("data").textContent);
const documentPane = getElement("document");

// A layer gives a value to each of its units, which are tokens or sentences. `starts`, `ends` and `values` are indexed
// by unit, and `ranking` lists the top units. A signed layer also shades negative values.
const EMPTY_LAYER = { starts: [], ends: [], values: [], ranking: [], peak: 0, isSigned: false };
const state = { layer: EMPTY_LAYER, spans: [], selectedSpan: null, cursorUnit: -1 };

// A book has too many tokens for one element each, so a block stays plain text until it is visible.
const getBlockText = (blockIndex) => data.text.slice(data.blocks[blockIndex], data.blocks[blockIndex + 1]);
const blocks = data.blocks.slice(1).map((_, blockIndex) => createElement("div", getBlockText(blockIndex)));
const visibleBlocks = new Set();
const renderedBlocks = new Set();

function createElement(tag, text) {
  const element = document.createElement(tag);
  element.textContent = text;
  return element;
}

/** Return the index of the last of `sortedValues` that is at most `value`, or -1. */
function findFloorIndex(sortedValues, value) {
  let low = 0;
  let high = sortedValues.length;
  while (low < high) {
    const middle = (low + high) >> 1;
    if (sortedValues[middle] <= value) low = middle + 1;
    else high = middle;
  }
  return low - 1;
}

/** Return the index of the unit that contains `offset`, or -1. */
function findUnit(offset) {
  const unit = findFloorIndex(state.layer.starts, offset);
  return offset < state.layer.ends[unit] ? unit : -1;
}

function getMagnitude({ values, isSigned }, unit) {
  const value = values[unit] ?? 0;
  return isSigned ? Math.abs(value) : Math.max(value, 0);
}

function getShade(unit) {
  const magnitude = getMagnitude(state.layer, unit);
  if (!magnitude) return 0;
  return Math.max(0, Math.ceil(SHADE_LEVELS * (1 + Math.log10(magnitude / state.layer.peak) / SHADE_DECADES)));
}

/** Create the element for the text from `start` to `end`, which crosses no boundary of a unit or of `spans`. */
function createRunElement(start, end, spans) {
  const unit = findUnit(start);
  const enclosingSpans = spans.filter((span) => span.start <= start && start < span.end);
  const element = createElement("span", data.text.slice(start, end));
  Object.assign(element.dataset, { start, unit });
  element.style.setProperty("--shade", getShade(unit));
  element.className = enclosingSpans.at(-1)?.className ?? "";
  element.classList.toggle("selected", enclosingSpans.includes(state.selectedSpan));
  element.classList.toggle("negative", state.layer.values[unit] < 0);
  element.classList.toggle("cursor", unit >= 0 && unit === state.cursorUnit);
  return element;
}

function renderBlock(blockIndex) {
  if (renderedBlocks.has(blockIndex)) return;
  renderedBlocks.add(blockIndex);
  const [blockStart, blockEnd] = data.blocks.slice(blockIndex, blockIndex + 2);
  const spans = state.spans.filter((span) => span.start < blockEnd && span.end > blockStart);
  const unitOffsets = [state.layer.starts, state.layer.ends].flatMap((offsets) =>
    offsets.slice(findFloorIndex(offsets, blockStart) + 1, findFloorIndex(offsets, blockEnd) + 1),
  );
  const spanOffsets = spans.flatMap((span) => [span.start, span.end]);
  const boundaries = [...new Set([blockStart, blockEnd, ...unitOffsets, ...spanOffsets])]
    .filter((offset) => offset >= blockStart && offset <= blockEnd)
    .sort((a, b) => a - b);
  const runs = boundaries.slice(1).map((end, index) => createRunElement(boundaries[index], end, spans));
  blocks[blockIndex].replaceChildren(...runs);
}

function rerenderBlocks() {
  for (const blockIndex of renderedBlocks) blocks[blockIndex].textContent = getBlockText(blockIndex);
  renderedBlocks.clear();
  visibleBlocks.forEach(renderBlock);
}

/** Return the top and bottom of the character at `offset`, in pixels below the top of the pane's viewport. */
function measureCharacter(offset) {
  const blockIndex = findFloorIndex(data.blocks, offset);
  renderBlock(blockIndex);
  const run = [...blocks[blockIndex].children].findLast((element) => element.dataset.start <= offset);
  const range = new Range();
  range.setStart(run.firstChild, offset - run.dataset.start);
  range.setEnd(run.firstChild, offset - run.dataset.start + 1);
  const { top, bottom } = range.getBoundingClientRect();
  const paneTop = documentPane.getBoundingClientRect().top;
  return { top: top - paneTop, bottom: bottom - paneTop };
}

function isOffsetVisible(offset) {
  const { top, bottom } = measureCharacter(offset);
  return top >= 0 && bottom <= documentPane.clientHeight;
}

/** Scroll `offset` to `heightFraction` of the pane's height. scrollIntoView would also scroll an enclosing notebook. */
function scrollToOffset(offset, heightFraction = 1 / 2) {
  const { top, bottom } = measureCharacter(offset);
  documentPane.scrollTop += (top + bottom) / 2 - heightFraction * documentPane.clientHeight;
}

function formatValue(value, isSigned) {
  if (!value) return "0";
  const text = Math.abs(value) < 1e-3 || Math.abs(value) >= 100 ? value.toExponential(1) : value.toPrecision(2);
  return isSigned && value > 0 ? `+${text}` : text;
}

/** Outline `unit` and print its value. -1 clears the cursor. */
function setCursor(unit) {
  const { starts, ends, values, ranking, quantity, isSigned } = state.layer;
  state.cursorUnit = unit;
  for (const run of documentPane.querySelectorAll(".cursor")) run.classList.remove("cursor");
  getElement("readout").replaceChildren();
  if (unit < 0) return;
  for (const run of documentPane.querySelectorAll(`[data-unit="${unit}"]`)) run.classList.add("cursor");
  const rank = ranking.indexOf(unit) + 1;
  getElement("readout").append(
    createElement("b", `${quantity} ${formatValue(values[unit], isSigned)}`),
    rank ? `, rank ${rank}: ` : ": ",
    createElement("bdi", JSON.stringify(data.text.slice(starts[unit], ends[unit]))),
  );
}

/** Scroll to `span` unless all of it is visible, and put the cursor on its unit with the largest magnitude. */
function revealSpan({ start, end }) {
  if (start >= end) return;
  if (!isOffsetVisible(start) || !isOffsetVisible(end - 1)) scrollToOffset(start, 1 / 4);
  const { layer } = state;
  let peakUnit = findUnit(start);
  for (let unit = findFloorIndex(layer.starts, start) + 1; layer.starts[unit] < end; unit++) {
    if (getMagnitude(layer, unit) > getMagnitude(layer, peakUnit)) peakUnit = unit;
  }
  // `ranking` comes from the exact values, so it resolves ties between rounded ones.
  setCursor(layer.ranking.find((unit) => layer.starts[unit] < end && layer.ends[unit] > start) ?? peakUnit);
}

function selectSpan(span) {
  state.selectedSpan = span;
  rerenderBlocks();
  revealSpan(span);
}

/** Return the unit `step` after the cursor, or the first visible unit if the cursor was scrolled out of view. */
function findAdjacentUnit(step) {
  const { starts } = state.layer;
  if (state.cursorUnit >= 0 && isOffsetVisible(starts[state.cursorUnit])) return state.cursorUnit + step;
  const paneTop = documentPane.getBoundingClientRect().top;
  const blockIndex = blocks.findIndex((block) => block.getBoundingClientRect().bottom > paneTop);
  let unit = Math.max(0, findFloorIndex(starts, data.blocks[blockIndex]));
  while (unit < starts.length - 1 && measureCharacter(starts[unit]).top < 0) unit++;
  return unit;
}

/** Return the unit `step` ranks below the cursor, or the top unit if the cursor has no rank. */
function findRankedUnit(step) {
  const { ranking } = state.layer;
  const rankIndex = ranking.indexOf(state.cursorUnit);
  return ranking[rankIndex < 0 ? 0 : rankIndex + step];
}

const UNIT_FINDERS_BY_KEY = {
  arrowright: () => findAdjacentUnit(1),
  arrowleft: () => findAdjacentUnit(-1),
  n: () => findRankedUnit(1),
  p: () => findRankedUnit(-1),
  t: () => state.layer.ranking[0],
};

function handleKeyDown(event) {
  const findTargetUnit = UNIT_FINDERS_BY_KEY[event.key.toLowerCase()];
  const isTextSelection = event.shiftKey && event.key.startsWith("Arrow");
  if (!findTargetUnit || isTextSelection || event.ctrlKey || event.metaKey || event.altKey) return;
  event.preventDefault();
  const unit = findTargetUnit();
  const offset = state.layer.starts[unit];
  if (offset === undefined) return;
  if (!isOffsetVisible(offset)) scrollToOffset(offset);
  setCursor(unit);
}

function handlePointer(event) {
  const unit = Number(event.target.dataset.unit);
  if (unit >= 0 && unit !== state.cursorUnit) setCursor(unit);
}

function handleVisibilityChange(entries) {
  for (const entry of entries) {
    const blockIndex = blocks.indexOf(entry.target);
    if (entry.isIntersecting) visibleBlocks.add(blockIndex);
    else visibleBlocks.delete(blockIndex);
  }
  visibleBlocks.forEach(renderBlock);
}

const observer = new IntersectionObserver(handleVisibilityChange, { root: documentPane, rootMargin: "600px" });
for (const block of blocks) {
  documentPane.append(block);
  observer.observe(block);
}
documentPane.addEventListener("keydown", handleKeyDown);
documentPane.addEventListener("pointermove", handlePointer);
documentPane.addEventListener("pointerdown", handlePointer);
