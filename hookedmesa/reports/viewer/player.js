const STEPS_A_SECOND = 25;
const LONGEST_PLAY_SECONDS = 15;

async function loadPlotly() {
  const bytes = Uint8Array.from(atob(byId("plotly").textContent), (letter) => letter.charCodeAt(0));
  const stream = new Blob([bytes]).stream().pipeThrough(new DecompressionStream("gzip"));
  document.head.append(element("script", "", await new Response(stream).text()));
}

const slider = byId("time");
let showStep = () => {};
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

function markHandedSteps(scene, last) {
  const spans = scene.episodes.flatMap((episode) => episode.handed);
  byId("key").textContent = spans.length ? "steps handed over" : "";
  for (const [from, to] of spans) {
    const { style } = byId("handed").appendChild(element("i", ""));
    Object.assign(style, { left: `${(100 * from) / last}%`, width: `${(100 * (to + 1 - from)) / last}%` });
  }
}

function showScene(scene) {
  pause();
  document.querySelectorAll("#viewer .js-plotly-plot").forEach((plot) => Plotly.purge(plot));
  for (const id of ["captions", "stages", "handed", "traces"]) byId(id).replaceChildren();
  byId("why").textContent = scene.why;
  byId("arena").hidden = !scene.arena.reach;
  byId("notes").replaceChildren(...scene.notes.map((note) => element("p", "note", note)));
  byId("playing").hidden = !scene.episodes.length;
  const last = (slider.max = Math.max(1, ...scene.episodes.map((episode) => episode.length)));
  byId("playing").style.setProperty("--columns", Math.min(scene.episodes.length, 4));
  markHandedSteps(scene, last);
  const stages = scene.episodes.map((episode, index) => addStage(scene, episode, index));
  const traces = new Traces(scene, last, (step) => (pause(), seek(step)));
  showStep = (step) => {
    byId("clock").textContent = `step ${step} of ${last}`;
    stages.forEach((show) => show(step));
    traces.show(step);
  };
  seek(0);
}

const scenes = JSON.parse(byId("scenes").textContent);
byId("waiting").textContent = "Loading…";
await loadPlotly();
byId("waiting").remove();
byId("player").hidden = false;
byId("scene-choice").hidden = scenes.length < 2;
byId("scene").append(...scenes.map((scene, place) => new Option(scene.title, place)));
byId("scene").onchange = ({ target }) => showScene(scenes[target.value]);
byId("play").onclick = () => (animation === null ? play() : pause());
slider.oninput = () => (pause(), seek(slider.valueAsNumber));
showScene(scenes[0]);
