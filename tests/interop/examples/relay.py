"""Stands between one client and a cluster's nodes, to ration and to cut its connections."""

import asyncio
import contextlib
import threading


class Relay:
    """Listens on a port for each node, which `servers` lists. `node` is the index last dialled."""

    def __init__(self, nodes, allowance):
        self._allow(allowance)
        self._writers, self.node = [], 0
        self._loop = asyncio.new_event_loop()
        self._listeners = [
            self._loop.run_until_complete(self._listen(index, address))
            for index, address in enumerate(nodes)
        ]
        ports = [listener.sockets[0].getsockname()[1] for listener in self._listeners]
        self.servers = ",".join(f"127.0.0.1:{port}" for port in ports)
        self._thread = threading.Thread(target=self._loop.run_forever)

    def __enter__(self):
        self._thread.start()
        return self

    def __exit__(self, *_):
        asyncio.run_coroutine_threadsafe(self._close(), self._loop).result()
        self._loop.call_soon_threadsafe(self._loop.stop)
        self._thread.join()
        self._loop.close()

    def allow(self, size):
        """Lets each connection from now on, and the present one, send this many more bytes."""
        self._loop.call_soon_threadsafe(self._allow, size)

    def cut(self):
        for writer in self._writers[:]:
            self._loop.call_soon_threadsafe(writer.transport.abort)

    def _allow(self, size):
        self._allowance = self._left = size

    async def _listen(self, index, address):
        async def serve(client_reader, client_writer):
            with contextlib.closing(client_writer), contextlib.suppress(OSError):
                node_reader, node_writer = await asyncio.open_connection(*address.split(":"))
                self.node = index
                self._writers += [client_writer, node_writer]
                self._left = self._allowance
                await asyncio.gather(
                    self._copy(client_reader, node_writer, is_rationed=True),
                    self._copy(node_reader, client_writer, is_rationed=False),
                )

        return await asyncio.start_server(serve, "127.0.0.1", 0)

    async def _copy(self, reader, writer, is_rationed):
        with contextlib.closing(writer), contextlib.suppress(OSError):
            while data := await reader.read(4096):
                while is_rationed and self._left <= 0 and not writer.is_closing():
                    await asyncio.sleep(0.01)
                self._left -= len(data) if is_rationed else 0
                writer.write(data)
                await writer.drain()

    async def _close(self):
        for it in self._listeners + self._writers:
            it.close()
        tasks = asyncio.all_tasks() - {asyncio.current_task()}
        for task in tasks:
            task.cancel()
        await asyncio.gather(*tasks, return_exceptions=True)
