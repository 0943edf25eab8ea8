// The chosen step and the chosen mark, and everything that shows them. report/explorer.py makes `data`.
const MARKED_ROWS = 12;
const byId = (id) => document.getElementById(id);

function describeStep(step, typical, isMedian) {
  if (!step.kind) return ["The whole window", ""];
  const batch = step.batch ? ` at batch ${+step.batch.toFixed(1)}` : "";
  const title = `Step ${step.step}: ${step.kind}${batch}, ${step.ms.toFixed(2)} ms`;
  if (!typical) return [title, ""];
  if (isMedian) return [title, "This is the median step."];
  const changes = Object.entries(step.ledger)
    .map(([line, ms]) => [line, ms - typical.ledger[line]])
    .filter(([, ms]) => Math.abs(ms) > Math.max(0.005, 0.005 * step.ms))
    .sort((a, b) => Math.abs(b[1]) - Math.abs(a[1]))
    .slice(0, 3)
    .map(([line, ms]) => `${line} ${ms > 0 ? "+" : "−"}${Math.abs(ms).toFixed(2)} ms`);
  return [title, `Against a typical step's ${typical.ms.toFixed(2)} ms: ${changes.join(", ") || "no line differs much"}.`];
}

// A row for each marked name: its means in the ledger, and its time in the chosen step.
function markedRows(mark, activities, lanes, ranks) {
  const rows = new Map();
  const rowOf = new Map();
  for (const number of mark.activities) {
    const { source, line, name, ms, calls } = activities[number];
    if (source === "host") continue;
    const key = `${line} ${name}`;
    if (!rows.has(key)) rows.set(key, { line, name, ms: 0, calls: 0, here: 0 });
    const row = rows.get(key);
    if (mark.has_means) {
      row.ms += ms;
      row.calls += calls;
    }
    rowOf.set(number, row);
  }
  for (const { events } of lanes) {
    for (const { activity, from, to } of events) if (rowOf.has(activity)) rowOf.get(activity).here += (to - from) / ranks;
  }
  const size = (row) => Math.max(row.ms, row.here);
  const sorted = [...rows.values()].filter(size).sort((a, b) => size(b) - size(a));
  const sum = (name, some) => {
    const total = (key) => some.reduce((so_far, row) => so_far + row[key], 0);
    return { name, ms: total("ms"), calls: total("calls"), here: total("here") };
  };
  const rest = sorted.slice(MARKED_ROWS);
  const shown = rest.length > 1 ? [...sorted.slice(0, MARKED_ROWS), sum(`${rest.length} more`, rest)] : sorted;
  return sorted.length === 1 ? shown : [...shown, sum("in all", sorted)];
}

function fillMarked(rows, palette) {
  const body = byId("marked").querySelector("tbody");
  body.replaceChildren();
  for (const { line, name, ms, calls, here } of rows) {
    const row = body.insertRow();
    for (const text of [ms.toFixed(3), calls.toFixed(1), here.toFixed(3)]) {
      Object.assign(row.insertCell(), { className: "number", textContent: text });
    }
    const swatch = Object.assign(document.createElement("i"), { className: "swatch", title: line ?? "" });
    swatch.style.background = palette[line] ?? "none";
    Object.assign(row.insertCell(), { className: "cut", title: name }).append(swatch, name);
  }
}

async function explore(data, palette) {
  const allLanes = await unpackLanes(data.lanes);
  const ranks = allLanes.filter((lane) => lane.label.endsWith("host")).length;
  const stepNumbered = (number) => data.steps.find((step) => step.step === number);
  const stepsView = byId("steps")?.view;
  let step, lanes, key, marked, redraw;

  function showMark() {
    const mark = data.marks[key];
    for (const row of document.querySelectorAll("[data-mark]")) row.classList.toggle("chosen", row.dataset.mark === key);
    byId("marked").hidden = !mark;
    byId("hint").hidden = !!mark;
    if (!mark) return;
    const has = (line) => mark.activities.some((number) => data.activities[number].line === line);
    byId("marked").classList.toggle("only-here", !mark.has_means);
    byId("marked-title").textContent = mark.title;
    for (const note of document.querySelectorAll("[data-with]")) note.hidden = !has(note.dataset.with);
    fillMarked(markedRows(mark, data.activities, lanes, ranks), palette);
  }

  async function showStep(number, oneLayer = false) {
    step = stepNumbered(number);
    lanes = lanesOfStep(allLanes, step.drawn ? step : { ...step, end_ns: step.start_ns });
    const span = oneLayer ? [step.layer_start_ns, step.layer_end_ns] : [step.start_ns, step.end_ns];
    const [title, against] = describeStep(step, data.typical_means, number === data.typical);
    byId("step-title").textContent = oneLayer ? `${title}; layer ${step.layer}` : title;
    byId("step-note").textContent = against;
    byId("left-out").hidden = step.drawn && !(data.cut_ns !== null && data.cut_ns < step.end_ns);
    byId("left-out").textContent = step.drawn
      ? "The rest of this timeline has too many operations for one page."
      : `This step's operations did not fit the page. Add --step ${number} to the command to get them.`;
    const pressed = { typical: number === data.typical, slowest: number === data.slowest, layer: oneLayer };
    for (const [name, value] of Object.entries(pressed)) byId(`show-${name}`).setAttribute("aria-pressed", value);
    const place = data.steps.indexOf(step);
    const possible = {
      previous: place > 0,
      next: place < data.steps.length - 1,
      typical: data.typical !== null,
      slowest: data.slowest !== null,
      layer: step.drawn && (step.layer ?? null) !== null,
    };
    for (const [name, value] of Object.entries(possible)) byId(`show-${name}`).disabled = !value;
    const ms = span.map((ns) => (ns - step.start_ns) / NS_PER_MS);
    redraw = await drawTimeline(byId("timeline"), data.timeline, lanes, ms, data.activities, () => marked);
    await stepsView?.signal("shown", number).runAsync();
    showMark();
  }

  async function choose(clicked) {
    key = clicked === key ? null : clicked;
    const mark = data.marks[key];
    marked = mark ? new Set(mark.activities) : null;
    if (mark && mark.step !== null && mark.step !== step.step) await showStep(mark.step);
    else await redraw().then(showMark);
    if (mark) byId("timeline").scrollIntoView({ block: "nearest", behavior: "smooth" });
  }

  // One change at a time: drawing is asynchronous, and clicks can come faster.
  let queue = Promise.resolve();
  const inTurn = (change) => (document.body.busy = queue = queue.then(change));
  const neighbour = (offset) => (data.steps[data.steps.indexOf(step) + offset] ?? step).step;
  const isOneLayer = () => byId("show-layer").getAttribute("aria-pressed") === "true";
  const buttons = {
    "show-previous": () => showStep(neighbour(-1)),
    "show-next": () => showStep(neighbour(1)),
    "show-typical": () => showStep(data.typical),
    "show-slowest": () => showStep(data.slowest),
    "show-layer": () => showStep(step.step, !isOneLayer()),
    unmark: () => choose(key),
  };
  for (const [id, change] of Object.entries(buttons)) byId(id).addEventListener("click", () => inTurn(change));
  for (const row of document.querySelectorAll("[data-mark]")) {
    // Selecting a cure's text, to copy it, is no click.
    row.addEventListener("click", () => getSelection().isCollapsed && inTurn(() => choose(row.dataset.mark)));
    row.addEventListener("keydown", (event) => event.key === "Enter" && inTurn(() => choose(row.dataset.mark)));
  }
  stepsView?.addEventListener("click", (_, item) => item?.datum?.step >= 0 && inTurn(() => showStep(item.datum.step)));
  await inTurn(() => showStep(data.first));
}
