const [WIDTH, HEIGHT] = [600, 160];

/** Draws each step's loss into the figure. */
export function drawCurve(figure, losses) {
  const top = losses.reduce((largest, loss) => Math.max(largest, loss), 1e-9);
  const point = (loss, index) => `${(index * WIDTH) / Math.max(losses.length - 1, 1)},${HEIGHT * (1 - loss / top)}`;
  figure.querySelector("polyline").setAttribute("points", losses.map(point).join(" "));
  figure.querySelector("figcaption").textContent = losses.length
    ? `Loss ${losses.at(-1).toPrecision(3)} at step ${losses.length}, from ${losses[0].toPrecision(3)}`
    : "The loss will appear here. Lower is better.";
}
