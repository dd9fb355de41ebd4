// The side panel: questions, rounds and their evidence. It decodes the layers that the document pane shows.
const tokenLayouts = data.layouts.map((deltas) => {
  let offset = 0;
  const starts = deltas.map((delta) => (offset += delta));
  return { starts, ends: [...starts.slice(1), data.text.length] };
});

/** Invert `_encode_values` in view.py. */
function decodeValues({ digits, minExponent }) {
  const getDigit = (index) => digits.charCodeAt(index) - "#".charCodeAt(0);
  return Float64Array.from({ length: digits.length / 2 }, (_, index) => {
    const signedCode = 90 * getDigit(2 * index) + getDigit(2 * index + 1) - 4050;
    const code = Math.abs(signedCode) - 1;
    return Math.sign(signedCode) * (10 + (code % 90)) * 10 ** (minExponent + Math.floor(code / 90));
  });
}

function createLayer({ starts, ends }, { values, ranking }, description) {
  const layer = { starts, ends, values: decodeValues(values), ranking, ...description };
  return { ...layer, peak: getMagnitude(layer, ranking[0]) };
}

function createButton(label, handleClick) {
  const button = createElement("button", label);
  button.addEventListener("click", handleClick);
  return button;
}

function createListItem(span) {
  const link = createElement("a", data.text.slice(span.start, span.end));
  Object.assign(link, { href: "#document", dir: "auto" });
  link.addEventListener("click", (event) => {
    event.preventDefault();
    selectSpan(span);
  });
  const depthPercent = Math.round((100 * span.start) / data.text.length);
  const item = createElement("li", "");
  if (span.label) item.append(Object.assign(createElement("cite", span.label), { dir: "auto" }));
  item.append(link, createElement("small", `${span.caption}, ${depthPercent}% into the document`));
  return item;
}

function setActiveButton(activeButton) {
  for (const button of getElement("rounds").children) button.setAttribute("aria-pressed", button === activeButton);
}

function showLegend({ values, peak, unitName, isSigned }) {
  getElement("legend").hidden = !values.length;
  getElement("keys").textContent = `Point at a ${unitName}, or press ← → in the text. By rank: T top, N next, P previous.`;
  getElement("scale").hidden = !peak;
  const [low, high] = [peak / 10 ** SHADE_DECADES, peak].map((value) => formatValue(value, false));
  getElement("scale").textContent = `${isSigned ? "Magnitude, log" : "Log"} scale from ${low} to ${high}`;
}

/** Show `layer` and mark `spans`, then scroll to `firstSpan` if there is one. */
function showLayer(layer, spans, firstSpan) {
  Object.assign(state, { layer, spans, selectedSpan: null });
  setCursor(-1);
  showLegend(layer);
  rerenderBlocks();
  drawMinimap();
  getElement("lists").scrollTop = 0;
  if (firstSpan) revealSpan(firstSpan);
}

/** Shade sentences by their effect on the answer. */
function showEffects(effects) {
  const layer = createLayer(effects, effects, { quantity: "Effect", unitName: "sentence", isSigned: true });
  const spans = effects.strongest.map(({ index, head, label }) => ({
    label,
    start: layer.starts[index],
    end: layer.ends[index],
    caption: `${formatValue(layer.values[index], true)}, most through head ${head}`,
  }));
  setActiveButton(getElement("rounds").lastChild);
  getElement("status").textContent =
    "How more attention to each sentence would move the answer's log-probability: orange up, purple down.";
  getElement("pool").hidden = true;
  getElement("effects").hidden = false;
  getElement("strongest").replaceChildren(...spans.map(createListItem));
  showLayer(layer, spans, spans[0]);
}

function describeRound(result, round) {
  if (!round && result.initialPool.length) return "No selection: the model answered from the given pool.";
  if (!round) return "No replay: the model answered from the document alone.";
  return [
    `New evidence in this round: ${round.evidence.length || "none"}.`,
    round.overBudget ? `Selected, but over the pool's budget: ${round.overBudget}.` : "",
    round.values ? "" : "This selector gives no relevance to shade by.",
  ].join(" ");
}

function createEvidenceSpans(evidence, className, origin) {
  return evidence.map(([start, end, edits, label]) => ({
    start,
    end,
    label,
    className,
    caption: edits ? `${origin} (${edits})` : origin,
  }));
}

/** Shade tokens by their relevance in one round. A result with no rounds is shown unshaded. */
function showRound(result, roundIndex) {
  const round = result.rounds[roundIndex];
  const newSpans = createEvidenceSpans(round?.evidence ?? [], "new", `round ${roundIndex + 1}`);
  const previousSpans = [
    ...createEvidenceSpans(result.initialPool, "previous", "given"),
    ...result.rounds
      .slice(0, roundIndex)
      .flatMap(({ evidence }, index) => createEvidenceSpans(evidence, "previous", `round ${index + 1}`)),
  ];
  const spans = [...previousSpans, ...newSpans];
  setActiveButton(round && getElement("rounds").children[roundIndex]);
  getElement("status").textContent = describeRound(result, round);
  getElement("pool").hidden = false;
  getElement("effects").hidden = true;
  showEvidenceList("new-evidence", newSpans, previousSpans.length + 1);
  showEvidenceList("previous-evidence", previousSpans, 1);
  const description = { quantity: "Relevance", unitName: "token", isSigned: false };
  const layer = round?.values ? createLayer(tokenLayouts[result.layout], round, description) : EMPTY_LAYER;
  showLayer(layer, spans, round ? newSpans[0] : spans[0]);
}

/** List `spans`, numbered by their position in the pool. */
function showEvidenceList(id, spans, firstNumber) {
  const list = getElement(id);
  list.parentElement.hidden = !spans.length;
  list.start = firstNumber;
  list.replaceChildren(...spans.map(createListItem));
}

function showQuestion(questionIndex) {
  const result = data.questions[questionIndex];
  for (const field of ["question", "answer", "thought"]) getElement(field).textContent = result[field];
  getElement("thinking").hidden = !result.thought;
  getElement("answer-details").textContent =
    `Replay added ${result.replayTokens} tokens.` + (result.cutOff ? " The token budget cut the reply off." : "");
  const buttons = result.rounds.map((_, index) => createButton(`Round ${index + 1}`, () => showRound(result, index)));
  if (result.effects) buttons.push(createButton("Effect", () => showEffects(result.effects)));
  getElement("rounds").replaceChildren(...buttons);
  getElement("summary").scrollTop = 0;
  showRound(result, 0);
}

const questionSelect = getElement("questions");
questionSelect.append(...data.questions.map((result) => createElement("option", result.question)));
questionSelect.hidden = data.questions.length < 2;
questionSelect.addEventListener("change", () => showQuestion(questionSelect.selectedIndex));

// Scrolling needs a layout, which a hidden iframe in a notebook gets only later.
const layoutObserver = new ResizeObserver(() => {
  if (!documentPane.clientHeight) return;
  layoutObserver.disconnect();
  showQuestion(questionSelect.selectedIndex);
});
if (documentPane.clientHeight) showQuestion(0);
else layoutObserver.observe(documentPane);
