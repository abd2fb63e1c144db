"""A gateway takes over the very socket of the one that it replaces.

With a socket each, the connections that wait in the old one's queue would be reset when it closes.
"""

import asyncio
import contextlib
import os
import socket
import struct

from mixfleet.config.gateway import GatewayArgs

_ANSWER_S = 5


def _address(args: GatewayArgs) -> str:
    """An abstract one. Like a port, it belongs to this host's network and ends with its owner."""
    return f"\0mixfleet-gateway-{args.host}-{args.port}"


def _is_ours(link: socket.socket) -> bool:
    _, user, _ = struct.unpack("3i", link.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, 12))
    return bool(user == os.geteuid())


def inherit(args: GatewayArgs) -> socket.socket | None:
    with socket.socket(socket.AF_UNIX) as link, contextlib.suppress(OSError):
        link.settimeout(_ANSWER_S)
        link.connect(_address(args))
        if _is_ours(link) and (descriptors := socket.recv_fds(link, 1, 1)[1]):
            return socket.socket(fileno=descriptors[0])
    return None


async def offer(args: GatewayArgs, listener: socket.socket) -> None:
    """Until it is cancelled. The address is free once the last gateway has stopped offering."""
    with socket.socket(socket.AF_UNIX) as door:
        door.setblocking(False)
        while True:
            try:
                door.bind(_address(args))
                break
            except OSError:
                await asyncio.sleep(0.5)
        door.listen()
        while True:
            link, _ = await asyncio.get_running_loop().sock_accept(door)
            with link, contextlib.suppress(OSError):
                if _is_ours(link):
                    socket.send_fds(link, [b"."], [listener.fileno()])
