// The arithmetic of the charts. A line has the logged values that thinning has kept, `xs` and `values`, and the
// `means` over `counts` finite values each, at `meanXs`. Only the means may be averaged: the others are extremes.
"use strict";

const ARRAY_TYPES = {u1: Uint8Array, u2: Uint16Array, u4: Uint32Array, f4: Float32Array, f8: Float64Array};
const MOST_POINTS_OF_A_BAND = 1000;
const EARLY_SHARE = 0.1;
const PADDING = 0.06;
// A narrower view is only worth it if it shows the rest at least this much larger.
const LEAST_ZOOM = 1.5;

const sum = numbers => numbers.reduce((total, number) => total + number, 0);
const lowest = numbers => numbers.reduce((a, b) => Math.min(a, b), Infinity);
const highest = numbers => numbers.reduce((a, b) => Math.max(a, b), -Infinity);
const ascending = numbers => Float64Array.from(numbers).sort();

function unpacked(text) {
  const [type, base64] = text.split(":");
  const characters = atob(base64);
  const bytes = new Uint8Array(characters.length);
  for (let index = 0; index < bytes.length; index++) bytes[index] = characters.charCodeAt(index);
  return Array.from(new ARRAY_TYPES[type](bytes.buffer));
}

// A curve that was not thinned comes without means, since each finite value is one.
function lineOf(xs, values, meanXs, means, counts) {
  const finiteXs = xs.filter((_, index) => Number.isFinite(values[index]));
  const finite = values.filter(Number.isFinite);
  const own = means ? {meanXs, means, counts} : {meanXs: finiteXs, means: finite, counts: finite.map(() => 1)};
  return {xs, values, finiteXs, finite, isThinned: Boolean(means), ...own};
}

// The mean of about `width` logged values around each of a line's means, with triangular weights. The window is
// centred, so the curve does not lag. It narrows towards the start, where curves are steep, and is cut off at the end.
function smoothed({means, counts}, width) {
  let before = 0;
  const places = counts.map(count => (before += count) - count / 2);
  return means.map((mean, index) => {
    const reach = Math.min(width / 2 + 1, places[index] + 0.5);
    let total = mean * counts[index], weights = counts[index];
    for (const side of [-1, 1]) {
      for (let other = index + side; Math.abs(places[other] - places[index]) < reach; other += side) {
        const weight = counts[other] * (1 - Math.abs(places[other] - places[index]) / reach);
        total += weight * means[other];
        weights += weight;
      }
    }
    return total / weights;
  });
}

// The mean and the sample standard deviation of several runs, each of which is a line with the `ys` at its `meanXs`.
// A run counts from its first finite value to its last, and is interpolated in between.
function band(members) {
  let xs = [...new Set(ascending(members.flatMap(({line}) => line.meanXs)))];
  const stride = Math.ceil(xs.length / Math.min(MOST_POINTS_OF_A_BAND, 2 * highest(members.map(({ys}) => ys.length))));
  xs = xs.filter((_, index) => index % stride === 0 || index === xs.length - 1);
  const columns = members.map(({line, ys}) => {
    const first = lowest(line.finiteXs), last = highest(line.finiteXs);
    return interpolated(xs, line.meanXs, ys).map((y, index) => (first <= xs[index] && xs[index] <= last ? y : NaN));
  });
  return xs.map((x, index) => {
    const ys = columns.map(column => column[index]).filter(Number.isFinite);
    const mean = sum(ys) / ys.length;
    const std = ys.length > 1 ? Math.sqrt(sum(ys.map(y => (y - mean) ** 2)) / (ys.length - 1)) : 0;
    return {x, mean, std, least: lowest(ys), count: ys.length};
  }).filter(point => point.count);
}

// The values at `wanted`, which are in order. Beyond its ends, the curve is level.
function interpolated(wanted, xs, ys) {
  const order = xs.map((_, index) => index).sort((a, b) => xs[a] - xs[b]);
  let next = 0;
  return wanted.map(x => {
    while (next < order.length && xs[order[next]] <= x) next++;
    const left = order[Math.max(next - 1, 0)], right = order[Math.min(next, order.length - 1)];
    return left === right ? ys[left] : ys[left] + (ys[right] - ys[left]) * (x - xs[left]) / (xs[right] - xs[left]);
  });
}

// A range for `curves` of finite values that has the `marked` ones in it, or null if the whole range will do.
// It leaves out the first tenth of each curve, and what lies far outside the others, as a run that blew up does.
function focusOf(curves, marked) {
  curves = curves.filter(values => values.length);
  if (sum(curves.map(values => values.length)) < 8) return null;
  const later = curves.map(values => ascending(values.slice(Math.min(Math.ceil(values.length * EARLY_SHARE), values.length - 1))));
  const ends = later.flatMap(values => [values[0], values.at(-1)]);
  // Each curve counts alike, however many points it has.
  const parts = Array.from({length: 20}, (_, part) => part / 20);
  const sample = ascending(later.flatMap(values => parts.map(part => values[Math.floor(values.length * part)])));
  const first = sample[Math.floor(sample.length / 4)], third = sample[Math.floor(sample.length * 3 / 4)];
  const reach = 6 * (third - first);
  const near = [...ends, ...sample].filter(value => first - reach <= value && value <= third + reach).concat(marked);
  const low = lowest(near), high = highest(near);
  const whole = highest(curves.map(highest)) - lowest(curves.map(lowest));
  if (!(high > low && (high - low) * LEAST_ZOOM < whole)) return null;
  return [low - PADDING * (high - low), high + PADDING * (high - low)];
}
