// Writes numbers, times and elements. Text from a job is only ever set as text.

export const $ = (selector) => document.querySelector(selector);

export function element(tag, properties = {}, ...children) {
  const made = Object.assign(document.createElement(tag), properties);
  made.append(...children);
  return made;
}

export function say(selector, text) {
  if ($(selector).textContent !== text) $(selector).textContent = text;
}

export const counted = (count, noun) => `${count} ${noun}${count === 1 ? "" : "s"}`;

export function duration(seconds) {
  if (!seconds) return "";
  return seconds < 90 ? `${Math.ceil(seconds)} s` : seconds < 5400 ? `${Math.round(seconds / 60)} min` : `${(seconds / 3600).toFixed(1)} h`;
}

// A number gets the digits that resolve a thousandth of `range`, at least four, and all its units.
export function numberText(value, range) {
  if (!value || !Number.isFinite(value)) return String(value);
  const whole = Math.floor(Math.log10(Math.abs(value))) + 1;
  const needed = range > 0 ? whole - Math.floor(Math.log10(range)) + 2 : 7;
  return String(Number(value.toPrecision(Math.min(Math.max(needed, 4, whole <= 9 ? whole : 0), 16))));
}

// A date arrives as seconds in a calendar whose months all have 31 days.
export function dateText(seconds) {
  const [second, minute, hour, day, month] = [60, 60, 24, 31, 12].map((count, i) => {
    const above = Math.floor(seconds / count), part = seconds - above * count;
    seconds = above;
    return String(part + (i > 2)).padStart(2, "0");
  });
  const year = (seconds < 0 ? "-" : "") + String(Math.abs(seconds)).padStart(4, "0");
  return `${year}-${month}-${day} ${hour}:${minute}:${second}`.replace(" 00:00:00", "");
}
