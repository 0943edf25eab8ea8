// A step can hold 100,000 events, far more than a chart can redraw while it is zoomed. So the chart gets
// only those in view, and those that are too narrow to see are merged into slots.
const SLOT_PIXELS = 2;
const NS_PER_MS = 1e6;
const UNMARKED_OPACITY = { kernel: 0.13, gap: 0.13, host: 0.45 }; // the host explains a marked gap
const GAP_OPACITY = 0.35;
const PALE = new Set(["sync call", "NVTX range", "elementwise", "norm", "quant"]); // need dark text

function duration(ms) {
  return ms < 1 ? `${(1000 * ms).toFixed(1)} µs` : `${ms.toFixed(3)} ms`;
}

async function unpackLanes(packed) {
  const bytes = Uint8Array.from(atob(packed), (character) => character.charCodeAt(0));
  const lanes = await new Response(new Blob([bytes]).stream().pipeThrough(new DecompressionStream("gzip"))).json();
  return lanes.map(({ label, activity, after_ns, ns }) => {
    let end = 0;
    const startNs = Float64Array.from(after_ns, (after, i) => (end += after + ns[i]) - ns[i]);
    return { label, activity, startNs, ns };
  });
}

// The lanes' events within one step, in ms from its start.
function lanesOfStep(lanes, step) {
  return lanes.map(({ label, activity, startNs, ns }) => {
    const events = [];
    for (let i = 0; i < ns.length && startNs[i] < step.end_ns; i++) {
      const [start, end] = [Math.max(startNs[i], step.start_ns), Math.min(startNs[i] + ns[i], step.end_ns)];
      if (end <= start) continue;
      const [from, to] = [(start - step.start_ns) / NS_PER_MS, (end - step.start_ns) / NS_PER_MS];
      events.push({ activity: activity[i], from, to, ms: ns[i] / NS_PER_MS });
    }
    return { label, events };
  }).filter(({ label, events }) => events.length || !label.includes("stream"));
}

function tip({ source, line, name, role, hint }, ms, others) {
  const what = line === "host_gap" ? "the GPU waits for" : source === "host" ? "the host is in" : source;
  const rows = { [what]: others ? `${name}, and ${others} more` : name, time: duration(ms) };
  return Object.assign(rows, source !== "host" && { line }, role && { operator: role }, hint);
}

function visibleRows(lane, activities, marked, from, to, pixels) {
  const msPerPixel = (to - from) / pixels;
  const slotMs = SLOT_PIXELS * msPerPixel;
  const row = (number, start, end, strength, ms, others) => {
    const activity = activities[number];
    const isMarked = marked?.has(number);
    const usual = activity.source === "gap" ? GAP_OPACITY : 1;
    const opacity = marked ? (isMarked ? Math.max(0.7, strength * usual) : strength * UNMARKED_OPACITY[activity.source]) : strength * usual;
    const room = others === undefined ? (end - start) / msPerPixel - 8 : 0;
    const ink = marked && !isMarked ? "#4a5464" : opacity === 1 && !PALE.has(activity.line) ? "white" : "#1c2430";
    const { line } = activity;
    const name = line === "host_gap" ? `waits for ${activity.name}` : activity.name;
    return { lane: lane.label, name, line, start, end, opacity, room, ink, marked: !!isMarked, tip: tip(activity, ms, others) };
  };
  const slots = new Map();
  const rows = [];
  for (const event of lane.events) {
    if (event.from > to) break;
    if (event.to < from) continue;
    if (event.to - event.from >= slotMs) {
      // Half a pixel off the end keeps two kernels of one colour apart.
      rows.push(row(event.activity, Math.max(event.from, from), Math.min(event.to, to) - msPerPixel / 2, 1, event.ms));
      continue;
    }
    // However short, a marked event shows.
    const key = 2 * Math.floor(event.from / slotMs) + (marked?.has(event.activity) ? 1 : 0);
    if (!slots.has(key)) slots.set(key, { count: 0, ms: 0, longest: event });
    const slot = slots.get(key);
    slot.count += 1;
    slot.ms += event.ms;
    if (event.ms > slot.longest.ms) slot.longest = event;
  }
  const narrow = [...slots].map(([key, { count, ms, longest }]) => {
    const start = Math.floor(key / 2) * slotMs;
    return row(longest.activity, start, start + slotMs, Math.min(1, 0.3 + (0.7 * ms) / slotMs), ms, count - 1);
  });
  return [...narrow, ...rows].sort((a, b) => a.marked - b.marked);
}

// Draws `lanes` from `span[0]` to `span[1]` ms. `marked()` gives the marked activities, or null.
async function drawTimeline(element, template, lanes, span, activities, marked) {
  const spec = structuredClone(template);
  spec.height = lanes.length * (lanes.length < 5 ? 40 : lanes.length < 10 ? 26 : 16);
  for (const { encoding } of spec.layer) encoding.y.scale.domain = lanes.map((lane) => lane.label);
  spec.layer[0].encoding.x.scale.domain = span;
  element.view?.finalize();
  const { view } = await vegaEmbed(element, spec, { actions: false, renderer: "canvas" });
  const draw = () => {
    const [from, to] = view.scale("x").domain();
    const rows = lanes.flatMap((lane) => visibleRows(lane, activities, marked(), from, to, view.width()));
    return view.data("rows", rows).runAsync();
  };
  let frame;
  const drawSoon = () => {
    cancelAnimationFrame(frame);
    frame = requestAnimationFrame(draw);
  };
  element.view = view.addSignalListener("zoom", drawSoon).addSignalListener("width", drawSoon);
  await draw();
  return draw;
}
