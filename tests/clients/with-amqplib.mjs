// amqplib on a confirm channel, with a topic exchange and an exclusive queue.

import { connect } from "amqplib";

const [url, ...delays] = process.argv.slice(2);
const connection = await connect(url);
const channel = await connection.createConfirmChannel();
await channel.assertExchange("reminders", "x-delayed-message", { arguments: { "x-delayed-type": "topic" } });
const { queue } = await channel.assertQueue("", { exclusive: true });
await channel.bindQueue(queue, "reminders", "remind.*");

const started = performance.now();
for (const delay of delays) {
  channel.publish("reminders", "remind.me", Buffer.from(delay), { headers: { "x-delay": Number(delay) } });
}
await channel.waitForConfirms();

let left = delays.length;
await channel.consume(queue, (message) => {
  if (message === null) throw new Error("the broker cancelled the consumer");
  const waited = Math.round(performance.now() - started);
  console.log(`${message.content} ${waited} ${message.properties.headers?.["x-delay"]}`);
  channel.ack(message);
  if (--left === 0) void connection.close();
});
