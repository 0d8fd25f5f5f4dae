// Numbers, times and bytes as people read them.

/** @import { Text } from "./api.js" */

/** @param {number} count */
export const number = (count) => count.toLocaleString();

/** @param {number} count */
export const compact = (count) => count.toLocaleString(undefined, { notation: "compact" });

/**
 * @param {number} count
 * @param {string} noun
 */
export const counted = (count, noun) => `${number(count)} ${noun}${count === 1 ? "" : "s"}`;

/** @param {number} bytes */
export function size(bytes) {
  const power = Math.min(4, Math.floor(Math.log2(Math.max(bytes, 1)) / 10));
  return `${(bytes / 1024 ** power).toFixed(power ? 1 : 0)} ${["B", "KiB", "MiB", "GiB", "TiB"][power]}`;
}

/** @param {number} time */
export const moment = (time) => new Date(time).toLocaleString(undefined, { dateStyle: "medium", timeStyle: "medium" });

/** @param {number} time */
export const hour = (time) => new Date(time).toLocaleString(undefined, { timeStyle: "short" });

/** @param {number} time */
export const day = (time) => new Date(time).toLocaleString(undefined, { month: "short", day: "numeric" });

/**
 * Such as "in 1 h 30 min", or "5 s ago".
 * @param {number} time
 * @param {number} now
 */
export function relative(time, now) {
  const seconds = Math.round(Math.abs(time - now) / 1000);
  if (seconds === 0) return "now";
  const amounts = [seconds / 86400, (seconds / 3600) % 24, (seconds / 60) % 60, seconds % 60].map(Math.floor);
  const first = amounts.findIndex((amount) => amount > 0);
  const parts = amounts.map((amount, index) => (amount ? `${amount} ${["d", "h", "min", "s"][index]}` : ""));
  const span = parts.slice(first, first + 2).join(" ").trim();
  return time > now ? `in ${span}` : `${span} ago`;
}

/**
 * Bytes that are not text are shown in hexadecimal.
 * @param {Text | null} value
 */
export function text(value) {
  if (value === null || typeof value === "string") return value ?? "";
  return Array.from(atob(value.base64), (byte) => byte.charCodeAt(0).toString(16).padStart(2, "0")).join(" ");
}
