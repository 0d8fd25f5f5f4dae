"""aio-pika with its defaults: a robust connection, confirms and `mandatory`."""

import asyncio
import sys
import time

import aio_pika


async def main(url: str, delays: list[int]) -> None:
    async with await aio_pika.connect_robust(url) as connection:
        channel = await connection.channel(on_return_raises=True)
        exchange = await channel.declare_exchange(
            "reminders", aio_pika.ExchangeType.X_DELAYED_MESSAGE, durable=True, arguments={"x-delayed-type": "direct"}
        )
        queue = await channel.declare_queue("due", durable=True)
        await queue.bind(exchange, "remind")

        started = time.monotonic()
        for delay in delays:
            await exchange.publish(aio_pika.Message(str(delay).encode(), headers={"x-delay": delay}), "remind")

        async with queue.iterator() as messages:
            for _ in delays:
                message = await anext(messages)
                print(message.body.decode(), round((time.monotonic() - started) * 1000), message.headers["x-delay"])
                await message.ack()


asyncio.run(main(sys.argv[1], [int(delay) for delay in sys.argv[2:]]))
