"""Taskiq in its plugin mode. It declares the topology itself, and tasks do not see the headers."""

import asyncio
import sys
import time

from taskiq.receiver import Receiver
from taskiq_aio_pika import AioPikaBroker


async def main(url: str, delays: list[int]) -> None:
    broker = AioPikaBroker(url, delayed_message_exchange_plugin=True)
    broker.is_worker_process = True

    @broker.task(task_name="report")
    async def report(delay: int, started: float) -> None:
        print(delay, round((time.monotonic() - started) * 1000))

    await broker.startup()
    for delay in delays:
        await report.kicker().with_labels(delay=delay / 1000).kiq(delay, time.monotonic())

    worker, messages = Receiver(broker, max_async_tasks=1), broker.listen()
    for _ in delays:
        await worker.callback(await anext(messages), raise_err=True)
    await messages.aclose()
    await broker.shutdown()


asyncio.run(main(sys.argv[1], [int(delay) for delay in sys.argv[2:]]))
