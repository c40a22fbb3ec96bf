// Each stage is filled once, and gives a function that shows a step.
function filmStage(screen, episode) {
  const image = Object.assign(element("img", "frame"), { alt: `A frame of ${episode.name}` });
  screen.append(image);
  let shown = -1;
  return (step) => {
    const index = Math.max(0, episode.frame_steps.findLastIndex((at) => at <= step));
    if (index !== shown) image.src = `data:image/jpeg;base64,${episode.frames[index]}`;
    shown = index;
  };
}

function fieldStage(screen, scene, episode, index) {
  const { x, y, goal_x, goal_y, basin_x, basin_y } = episode.places;
  const { reach, width } = scene.arena;
  const plot = screen.appendChild(element("div", "field"));
  const color = colourOf(index);
  const axis = { range: [-1.05 * reach, 1.05 * reach], visible: false, fixedrange: true };
  const line = (xs, ys, style) => ({ x: xs, y: ys, mode: "lines", line: style });
  const mark = (xs, ys, text, symbol, size) => ({
    x: [xs], y: [ys], text: [text], mode: "markers+text", textposition: "top center",
    textfont: { size: 11 }, marker: { symbol, size, color: "#1b1f23" },
  });
  // Stacked discs shade the field, with an edge wherever it falls by a tenth of its height.
  const radii = [1, 2, 3, 4, 5, 6, 7, 8, 9].map((n) => width * Math.sqrt(-2 * Math.log(n / 10)));
  return (step) => {
    const at = placeOf(scene, episode, step);
    const shapes = radii.map((r) => ({
      type: "circle", layer: "below", fillcolor: "rgba(0, 0, 0, 0.03)", line: { width: 0 },
      x0: goal_x[at] - r, x1: goal_x[at] + r, y0: goal_y[at] - r, y1: goal_y[at] + r,
    }));
    const data = [
      line(x, y, { color, width: 1, dash: "dot" }),
      mark(x[0], y[0], "start", "square", 6),
      mark(goal_x[at], goal_y[at], "goal", "star", 10),
      mark(basin_x[at], basin_y[at], "basin", "x", 8),
      line(x.slice(0, at + 1), y.slice(0, at + 1), { color, width: 3 }),
      { x: [x[at]], y: [y[at]], mode: "markers", marker: { color, size: 10, line: { color: "white", width: 1 } } },
    ];
    const layout = { xaxis: axis, yaxis: axis, shapes, showlegend: false, margin: { l: 0, r: 0, t: 0, b: 0 } };
    Plotly.react(plot, data, layout, { staticPlot: true, responsive: true });
  };
}

function addStage(scene, episode, index) {
  const caption = coloured("div", "caption", "", index);
  caption.append(element("b", "", episode.name), element("span", "", episode.score), element("small", "", episode.role));
  byId("captions").append(caption);

  const stage = byId("stages").appendChild(coloured("div", "stage", "", index));
  const status = element("span", "status");
  const screen = element("div", "screen");
  stage.append(element("b", "", episode.name), screen, status);
  let draw = () => {};
  if (episode.frames.length) draw = filmStage(screen, episode);
  else if (episode.places.x) draw = fieldStage(screen, scene, episode, index);
  return (step) => {
    const handed = isHanded(episode, step);
    stage.classList.toggle("handed", handed);
    status.textContent = step >= episode.length ? `ended at step ${episode.length}` : handed ? "handed over" : "";
    draw(step);
  };
}
