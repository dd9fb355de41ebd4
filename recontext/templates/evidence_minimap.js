// The overview strip. Its vertical axis is the character offset.
const MARK_CLICK_TOLERANCE_PIXELS = 3;
const minimap = getElement("minimap");

function drawMinimap() {
  const { width, height } = minimap;
  const getRow = (offset) => Math.min(Math.floor((offset / data.text.length) * height), height - 1);
  const peakUnits = new Array(height).fill(-1);
  const { layer } = state;
  layer.starts.forEach((start, unit) => {
    for (let row = getRow(start); row <= getRow(layer.ends[unit] - 1); row++) {
      if (getMagnitude(layer, unit) > getMagnitude(layer, peakUnits[row])) peakUnits[row] = unit;
    }
  });

  const context = minimap.getContext("2d");
  context.clearRect(0, 0, width, height);
  peakUnits.forEach((unit, row) => {
    const color = layer.values[unit] < 0 ? "190 131 214" : "230 159 0";
    context.fillStyle = `rgb(${color} / ${getShade(unit) / SHADE_LEVELS})`;
    context.fillRect(0, row, width, 1);
  });
  context.fillStyle = "#0072b2";
  for (const { start, end } of state.spans) {
    context.fillRect(0, getRow(start), width / 3, Math.max(2, getRow(end) - getRow(start)));
  }
}

/** Estimate the fraction of the text above the viewport coordinate `clientY`, by interpolation within its block. */
function estimateTextFraction(clientY) {
  const blockIndex = Math.max(0, blocks.findLastIndex((block) => block.getBoundingClientRect().top <= clientY));
  const { top, height } = blocks[blockIndex].getBoundingClientRect();
  const blockFraction = Math.min(1, Math.max(0, (clientY - top) / height));
  const [start, end] = data.blocks.slice(blockIndex, blockIndex + 2);
  return (start + blockFraction * (end - start)) / data.text.length;
}

function updateViewportMarker() {
  const { top, bottom } = documentPane.getBoundingClientRect();
  const [startPercent, endPercent] = [top, bottom].map((clientY) => 100 * estimateTextFraction(clientY));
  Object.assign(getElement("viewport-marker").style, { top: `${startPercent}%`, height: `${endPercent - startPercent}%` });
}

/** Centre the clicked offset. In a book one pixel can exceed the viewport, so a click on a mark goes to its span. */
function handleMinimapClick(event) {
  const { top, height } = minimap.getBoundingClientRect();
  const charactersPerPixel = data.text.length / height;
  const offset = Math.min(Math.max(0, Math.floor((event.clientY - top) * charactersPerPixel)), data.text.length - 1);
  const getDistance = ({ start, end }) => Math.max(start - offset, offset - end, 0);
  const [nearestSpan] = state.spans.toSorted((a, b) => getDistance(a) - getDistance(b));
  const isOnMark = nearestSpan && getDistance(nearestSpan) <= MARK_CLICK_TOLERANCE_PIXELS * charactersPerPixel;
  const isInsideSpan = nearestSpan?.start <= offset && offset < nearestSpan?.end;
  if (isOnMark && !isInsideSpan) {
    revealSpan(nearestSpan);
  } else {
    scrollToOffset(offset);
    setCursor(findUnit(offset));
  }
  documentPane.focus({ preventScroll: true });
}

minimap.addEventListener("click", handleMinimapClick);
documentPane.addEventListener("scroll", updateViewportMarker);
new ResizeObserver(updateViewportMarker).observe(documentPane);
