// A run's text reaches the page only through textContent.
const COLOURS = ["#0072B2", "#D55E00", "#009E73", "#CC79A7", "#808080", "#E69F00"];
const STEPS_A_SECOND = 25;
const LONGEST_PLAY_SECONDS = 15;
const ZOOM = 5;
const PICK_ORDER = ["Worst", "Lowest", "A failure", "Typical", "Clearest"];
const byId = (id) => document.getElementById(id);
const percent = (part) => `${100 * part}%`;

// Appends an element, in the colour of an episode if its index is given.
function add(parent, tag, className, text = "", index = null) {
  const made = Object.assign(document.createElement(tag), { className, textContent: text });
  if (index !== null) made.style.setProperty("--own", COLOURS[index % COLOURS.length]);
  return parent.appendChild(made);
}

function shape(parent, tag, attributes = {}) {
  const made = document.createElementNS("http://www.w3.org/2000/svg", tag);
  for (const [name, value] of Object.entries(attributes)) made.setAttribute(name, value);
  return parent.appendChild(made);
}

// The line breaks where a value is missing, and a value on its own is a dot.
const pathOf = (xs, ys) =>
  ys.map((y, n) => (y === null ? "" : ys[n - 1] == null ? `M${xs[n]} ${y}h0` : `L${xs[n]} ${y}`)).join("");

function figure(value) {
  if (value == null) return "–";
  const rounded = Number(value.toPrecision(4));
  return rounded && (Math.abs(rounded) < 1e-3 || Math.abs(rounded) >= 1e6) ? rounded.toExponential() : String(rounded);
}

// Round values between two ends, at most one more than `most`.
function ticks(low, high, most) {
  const power = 10 ** Math.floor(Math.log10((high - low) / most));
  const gap = power * [1, 2, 5, 10].find((each) => (high - low) / (power * each) <= most);
  const first = Math.ceil(low / gap);
  return Array.from({ length: Math.floor(high / gap) - first + 1 }, (_, n) => (first + n) * gap);
}

// The ends of a scale for these values. A flat one keeps a size of its own, which does not magnify its rounding.
function limits(values) {
  const known = values.filter((value) => value !== null);
  const [least, most] = [Math.min, Math.max].map((pick) => known.reduce((a, b) => pick(a, b), known[0] ?? 0));
  const room = Math.max(0.06 * (most - least), 0.01 * Math.abs(most)) || 1;
  return [least - room, most + room];
}

const unitBox = (parent) => shape(parent, "svg", { viewBox: "0 0 1 1", preserveAspectRatio: "none", "aria-hidden": true });

// A row of dots for each agent. It gives a function that rings one seed.
function drawScores(topic) {
  const [low, high] = limits(topic.scores.flat());
  const across = (score) => (score - low) / (high - low);
  // The golden ratio spreads the dots evenly, and puts a seed at one height in every row.
  const down = (place) => 0.2 + 0.6 * ((place * 0.618) % 1);
  const { episodes } = topic.scenes[0];
  let [watched, pointed] = [-1, -1];
  const rings = topic.scores.map((scores, index) => {
    const failed = new Set(topic.failed[index]);
    const places = [...scores.keys()].filter((place) => scores[place] !== null).sort((a, b) => scores[a] - scores[b]);
    const row = add(byId("scores"), "div", "row", "", index);
    add(row, "b", "", episodes[index]?.name);
    if (failed.size) add(row, "small", "", ` ■ ${topic.failure} on ${failed.size} of ${scores.length}`);
    const strip = Object.assign(add(row, "div", "strip"), { tabIndex: 0, role: "group" });
    strip.ariaLabel = `Scores of ${episodes[index]?.name}. The arrow keys go through the seeds.`;
    const svg = unitBox(strip);
    shape(svg, "path", { class: "grid", d: ticks(low, high, 6).map((value) => `M${across(value)} 0V1`).join("") });
    for (const kind of ["dots", "failures"]) {
      const own = places.filter((place) => failed.has(place) === (kind === "failures"));
      shape(svg, "path", { class: kind, d: own.map((place) => `M${across(scores[place])} ${down(place)}h1e-4`).join("") });
    }
    strip.onpointermove = strip.onpointerdown = ({ clientX, clientY }) => {
      const { left, top, width, height } = strip.getBoundingClientRect();
      const apart = (place) => Math.hypot(left + across(scores[place]) * width - clientX, top + down(place) * height - clientY);
      ring(places.reduce((a, b) => (apart(b) < apart(a) ? b : a), places[0]));
    };
    strip.onkeydown = (event) => {
      const at = places.indexOf(pointed);
      const to = { ArrowLeft: at - 1, ArrowRight: at + 1, Home: 0, End: places.length - 1 }[event.key];
      if (to !== undefined) event.preventDefault(), ring(places[to] ?? pointed);
    };
    strip.onblur = strip.onpointerleave = (event) => event.pointerType === "touch" || ring(watched);
    return add(strip, "i", "ring");
  });
  const axis = add(byId("scores"), "div", "axis");
  for (const value of ticks(low, high, 6)) add(axis, "span", "x", figure(value)).style.left = percent(across(value));

  function ring(place) {
    pointed = place;
    rings.forEach((each, index) => {
      each.hidden = topic.scores[index][place] == null;
      Object.assign(each.style, { left: percent(across(topic.scores[index][place])), top: percent(down(place)) });
    });
    const scores = topic.scores.map((own, index) => `${episodes[index]?.name} ${figure(own[place])}`);
    byId("pointed").textContent = place >= 0 ? `○ seed ${topic.seeds[place]}: ${scores.join(", ")}` : "";
  }
  return (seed) => ring((watched = topic.seeds.indexOf(seed)));
}

// An episode has a value at every stride-th step, and one at its end.
const placeOf = (scene, episode, step) =>
  step >= episode.length ? Math.ceil(episode.length / scene.stride) : Math.floor(step / scene.stride);

// Each stage is filled once, and gives a function that shows a step.
function filmStage(screen, name, episode) {
  const image = Object.assign(add(screen, "img", "frame"), { alt: `A frame of ${name}` });
  let shown = -1;
  return (step) => {
    const index = Math.max(0, episode.frame_steps.findLastIndex((at) => at <= step));
    if (index !== shown) image.src = `data:image/jpeg;base64,${episode.frames[index]}`;
    shown = index;
  };
}

function fieldStage(screen, scene, episode) {
  const scale = 95 / scene.arena.reach;
  const track = (name) => [["x", scale], ["y", -scale]].map(([axis, by]) => episode.places[name + axis].map((v) => v && v * by));
  const [[x, y], goal, basin] = ["", "goal_", "basin_"].map(track);
  const field = shape(screen, "svg", { class: "field", viewBox: "-100 -100 200 200" });
  // Stacked discs shade the field, with an edge wherever it falls by a tenth of its height.
  const shading = shape(field, "g", { "fill-opacity": 0.03 });
  for (let n = 1; n < 10; n++) shape(shading, "circle", { r: scale * scene.arena.width * Math.sqrt(-2 * Math.log(n / 10)) });
  shape(field, "path", { class: "ahead", d: pathOf(x, y) });
  const behind = shape(field, "path", { class: "behind" });
  const mark = (name, d) => {
    const group = shape(field, "g");
    shape(group, "path", { class: "mark", d });
    shape(group, "text", { y: -7 }).textContent = name;
    return group;
  };
  const moving = [
    [mark("start", "M-2-2h4v4h-4z"), [[x[0]], [y[0]]]],
    [mark("goal", "M0-4L4 0L0 4L-4 0z"), goal],
    [mark("basin", "M-3-3L3 3M-3 3L3-3"), basin],
    [shading, goal],
    [shape(field, "circle", { class: "agent", r: 4.5 }), [x, y]],
  ];
  return (step) => {
    const at = placeOf(scene, episode, step);
    behind.setAttribute("d", pathOf(x, y.slice(0, at + 1)));
    for (const [each, [xs, ys]] of moving) each.setAttribute("transform", `translate(${xs[at] ?? xs[0]} ${ys[at] ?? ys[0]})`);
  };
}

function addStage(scene, episode, index) {
  const caption = add(byId("captions"), "div", "caption", "", index);
  for (const [tag, text] of [["b", episode.name], ["span", `${episode.score} · ${episode.ending} at step ${episode.length}`], ["small", episode.role]]) add(caption, tag, "", text);
  const stage = add(byId("stages"), "div", "stage", "", index);
  add(stage, "b", "", episode.name);
  const [screen, status] = [add(stage, "div", "screen"), add(stage, "span", "status")];
  let draw = () => {};
  if (filmOf(episode).frames.length) draw = filmStage(screen, episode.name, filmOf(episode));
  else if (episode.places.x) draw = fieldStage(screen, scene, episode);
  return (step) => {
    const handed = episode.handed.some(([from, to]) => from <= step && step <= to);
    stage.classList.toggle("handed", handed);
    stage.classList.toggle("over", step >= episode.length);
    status.textContent = step >= episode.length ? episode.ending : handed ? "handed over" : "";
    draw(step);
  };
}

// The charts beneath the slider. They share one range of steps.
class Traces {
  constructor(scene, last, wanted) {
    Object.assign(this, { scene, last, wanted, range: [0, last], charts: new Map() });
    for (const trace of scene.traces) if (wanted.get(trace.name) ?? trace.shown) this.add(trace);
    byId("add").onclick = () => {
      this.want(scene.traces[byId("more").value], true);
      // With nothing left to add, the button is gone.
      if (byId("adding").hidden) byId("traces").lastChild.querySelector("button").focus();
      else byId("add").scrollIntoView({ block: "nearest" });
    };
    byId("zoom").onclick = () => this.zoom(this.isZoomed() ? [0, last] : this.around(slider.valueAsNumber, Math.ceil(last / ZOOM)));
    this.list();
    this.zoom(this.range);
  }

  partOf = (step) => (step - this.range[0]) / (this.range[1] - this.range[0]);
  isZoomed = () => this.range[1] - this.range[0] < this.last;

  around(step, width) {
    const first = Math.max(0, Math.min(Math.round(step - width / 2), this.last - width));
    return [first, first + width];
  }

  zoom(range) {
    this.range = range;
    byId("zoom").ariaPressed = this.isZoomed();
    for (const [trace, { plot }] of this.charts) this.draw(plot, trace);
    this.show(slider.valueAsNumber);
  }

  // Zoomed charts turn the page when the step leaves them.
  follow(step) {
    const [first, end] = this.range;
    if (step < first || step > end) this.zoom(this.around(step, end - first));
    this.show(step);
  }

  list() {
    const hidden = this.scene.traces.filter((trace) => !this.charts.has(trace));
    byId("more").replaceChildren();
    for (const label of new Set(hidden.map((trace) => trace.group))) {
      const options = hidden.filter((trace) => trace.group === label).map((trace) => new Option(trace.name, this.scene.traces.indexOf(trace)));
      Object.assign(add(byId("more"), "optgroup", ""), { label }).append(...options);
    }
    byId("adding").hidden = !hidden.length;
  }

  want(trace, isWanted) {
    this.wanted.set(trace.name, isWanted);
    if (isWanted) this.add(trace);
    else this.charts.get(trace).box.remove(), this.charts.delete(trace);
    this.list();
    this.zoom(this.range);
  }

  add(trace) {
    const box = add(byId("traces"), "div", "trace");
    const head = add(box, "div", "head");
    add(head, "b", "", trace.name);
    const numbers = add(head, "span", "values");
    const values = this.scene.episodes.map(({ name }, index) => Object.assign(add(numbers, "span", "value", "", index), { title: name }));
    const onclick = () => {
      const next = box.nextElementSibling?.querySelector("button") ?? byId("more");
      this.want(trace, false);
      next.focus();
    };
    Object.assign(add(box, "button", "close", "×"), { title: `Remove ${trace.name}`, ariaLabel: `Remove ${trace.name}`, onclick });
    add(box, "small", "", trace.meaning);
    const area = add(box, "div", "area");
    const [plot, cursor, band] = ["plot", "cursor", "band"].map((name) => add(area, "div", name));
    this.charts.set(trace, { box, plot, cursor, values });
    this.listen(area, band);
  }

  // Hovering shows a step's values, a click goes there, and a drag with the mouse zooms.
  listen(area, band) {
    let from = null;
    const stepAt = ({ clientX }) => {
      const { left, width } = area.getBoundingClientRect();
      return Math.round(this.range[0] + Math.min(Math.max((clientX - left) / width, 0), 1) * (this.range[1] - this.range[0]));
    };
    const span = (event) => [from ?? event, event].map(stepAt).sort((a, b) => a - b);
    area.onpointerdown = (event) => area.setPointerCapture((from = event).pointerId);
    area.onpointermove = (event) => {
      const [left, right] = span(event).map(this.partOf);
      Object.assign(band.style, { left: percent(left), width: percent(right - left) });
      band.dataset.step = stepAt(event);
      this.show(slider.valueAsNumber, stepAt(event));
    };
    area.onpointerup = (event) => {
      const [low, high] = span(event);
      if (from && Math.abs(event.clientX - from.clientX) > 8 && high > low) this.zoom([low, high]);
      else pause(), seek(stepAt(event));
      from = null;
    };
    area.onpointerleave = () => ((from = null), this.show(slider.valueAsNumber));
    area.ondblclick = () => this.zoom([0, this.last]);
  }

  draw(plot, trace) {
    const { scene } = this;
    const [low, high] = limits([...trace.lines, trace.levels].flat());
    const depthOf = (value) => (value === null ? null : (high - value) / (high - low));
    plot.replaceChildren();
    const svg = unitBox(plot);
    const shades = scene.episodes.flatMap(({ handed }) => handed).map(([from, to]) => `M${this.partOf(from)} 0V1H${this.partOf(to + 1)}V0z`);
    shape(svg, "path", { class: "shade", d: shades.join("") });
    for (const value of ticks(low, high, 5)) {
      shape(svg, "path", { class: "grid", d: `M0 ${depthOf(value)}H1` });
      add(plot, "span", "y", figure(value)).style.top = percent(depthOf(value));
    }
    for (const step of ticks(...this.range, 6).filter(Number.isInteger)) add(plot, "span", "x", step).style.left = percent(this.partOf(step));
    for (const level of trace.levels) if (level !== null) shape(svg, "path", { class: "level", d: `M0 ${depthOf(level)}H1` });
    scene.episodes.forEach((episode, index) => {
      const line = trace.lines[index] ?? [];
      const xs = line.map((_, place) => this.partOf(Math.min(place * scene.stride, episode.length)));
      // The first is wider, and still shows where a later one lies on it.
      const kind = ["wide", "thin"][index] ?? "thin dashed";
      shape(svg, "path", { class: `line ${kind}`, stroke: COLOURS[index % COLOURS.length], d: pathOf(xs, line.map(depthOf)) });
    });
  }

  show(step, hovered = step) {
    for (const [trace, { cursor, values }] of this.charts) {
      cursor.hidden = step < this.range[0] || step > this.range[1];
      cursor.style.left = percent(this.partOf(step));
      this.scene.episodes.forEach((episode, index) => {
        const line = trace.lines[index] ?? [];
        values[index].textContent = line.length ? figure(line[placeOf(this.scene, episode, hovered)]) : "";
      });
    }
  }
}

const slider = byId("time");
let [showStep, stepBy] = [() => {}, () => {}];
let animation = null;

function seek(step) {
  slider.value = Math.round(step);
  showStep(slider.valueAsNumber);
}

function pause() {
  cancelAnimationFrame(animation);
  animation = null;
  byId("play").textContent = "Play";
}

function play() {
  const last = Number(slider.max);
  let step = slider.valueAsNumber < last ? slider.valueAsNumber : 0;
  let before = null;
  const tick = (now) => {
    const rate = Math.max(STEPS_A_SECOND, last / LONGEST_PLAY_SECONDS) * byId("speed").value;
    step += (rate * (now - (before ?? now))) / 1000;
    before = now;
    if (Math.round(step) !== slider.valueAsNumber) seek(step);
    if (step < last) animation = requestAnimationFrame(tick);
    else pause();
  };
  animation = requestAnimationFrame(tick);
  byId("play").textContent = "Pause";
}

function showScene(scene, wanted) {
  pause();
  for (const id of ["notes", "captions", "stages", "handed", "traces"]) byId(id).replaceChildren();
  const steps = scene.episodes.map((episode) => filmOf(episode).frame_steps);
  const apart = Math.max(1, ...steps.flatMap((own) => own.slice(1).map((step, n) => step - own[n])));
  byId("caveats").textContent = apart > 1 && scene.seed ? `Frames are up to ${apart} steps apart. ${scene.why}` : scene.why;
  byId("arena").hidden = !scene.arena.reach;
  for (const note of scene.notes) add(byId("notes"), "p", "note", note);
  byId("playing").hidden = !scene.episodes.length;
  const lengths = scene.episodes.map((episode) => episode.length);
  const last = (slider.max = Math.max(1, ...lengths));
  slider.value = 0;
  byId("playing").style.setProperty("--columns", Math.min(scene.episodes.length, 4));
  for (const [from, to] of scene.episodes.flatMap(({ handed }) => handed))
    Object.assign(add(byId("handed"), "i", "").style, { left: percent(from / last), width: percent((to + 1 - from) / last) });
  byId("key").hidden = !byId("handed").children.length;
  const stages = scene.episodes.map((episode, index) => addStage(scene, episode, index));
  const traces = new Traces(scene, last, wanted);
  showStep = (step) => {
    byId("clock").textContent = `step ${step} of ${last}`;
    stages.forEach((show) => show(step));
    traces.follow(step);
  };
  // Stepping goes to the next step that has values, so it passes over no ending.
  stepBy = (count) => {
    const now = slider.valueAsNumber;
    const to = ((count > 0 ? Math.floor : Math.ceil)(now / scene.stride) + count) * scene.stride;
    const endings = lengths.filter((length) => (length - now) * count > 0);
    pause();
    seek(count > 0 ? Math.min(to, last, ...endings) : Math.max(to, 0, ...endings));
  };
  seek(0);
}

function showTopic(topic) {
  const before = byId("picks").querySelector("[aria-pressed=true]")?.name;
  for (const id of ["scores", "picks"]) byId(id).replaceChildren();
  byId("title").textContent = topics.length > 1 ? "" : topic.title;
  byId("overview").hidden = !topic.seeds.length;
  byId("legend").textContent = `Each dot is the ${topic.readout} on one of ${topic.seeds.length} seeds.`;
  const ring = drawScores(topic);
  // The traces that the reader added or removed stay so from seed to seed.
  const wanted = new Map();
  const rank = ({ name }) => PICK_ORDER.indexOf(name) + 1 || PICK_ORDER.length + 1;
  const open = (pick) => {
    for (const button of byId("picks").children) button.ariaPressed = button.name === pick.name;
    byId("why").textContent = pick?.why ?? "";
    ring(pick?.seed);
    showScene(topic.scenes.find(({ seed }) => seed === pick?.seed) ?? topic.scenes[0], wanted);
  };
  for (const pick of topic.picks.toSorted((a, b) => rank(a) - rank(b)))
    Object.assign(add(byId("picks"), "button", "", pick.name), { name: pick.name, onclick: () => open(pick) });
  open(topic.picks.find(({ name }) => name === before) ?? topic.picks[0]);
}

const topics = JSON.parse(byId("scenes").textContent);
const filmed = topics.flatMap(({ scenes }) => scenes).flatMap(({ episodes }) => episodes);
const filmOf = (episode) => (episode.film < 0 ? episode : filmed.find(({ film }) => film === episode.film));
byId("player").hidden = false;
byId("topic-choice").hidden = topics.length < 2;
byId("topic").append(...topics.map((topic, place) => new Option(topic.title, place)));
byId("topic").onchange = ({ target }) => showTopic(topics[target.value]);
byId("play").onclick = () => (animation === null ? play() : pause());
byId("start").onclick = () => (pause(), seek(0));
for (const [id, count] of Object.entries({ back: -1, forward: 1, end: Infinity })) byId(id).onclick = () => stepBy(count);
slider.oninput = () => (pause(), seek(slider.valueAsNumber));
// Some browsers give a clicked button no focus, so the keys are heard on the whole page.
addEventListener("keydown", (event) => {
  const count = { ArrowLeft: -1, ArrowRight: 1 }[event.key];
  const isTaken = event.defaultPrevented || event.altKey || event.ctrlKey || event.metaKey || event.target.closest("select, .scroll");
  if (count && !isTaken) event.preventDefault(), stepBy(event.shiftKey ? 10 * count : count);
});
// The player stays on top, where it would cover a control that is scrolled to.
for (const id of ["traces", "adding"])
  byId(id).addEventListener("focusin", ({ target }) =>
    requestAnimationFrame(() => scrollBy(0, Math.min(0, target.getBoundingClientRect().top - byId("deck").getBoundingClientRect().bottom - 4))),
  );
showTopic(topics[0]);
