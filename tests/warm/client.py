"""Stands in for a process that the server forks: client.py SOCKET (SCRIPT | -c CODE) ARGUMENT..."""

import marshal
import os
import signal
import socket
import sys

server = socket.socket(socket.AF_UNIX)
server.connect(sys.argv[1])
socket.send_fds(server, [b"."], [0, 1, 2])
server.sendall(marshal.dumps((sys.argv[2:], os.path.realpath("."), dict(os.environ))))
replies = server.makefile()
pid = int(replies.readline())
for number in signal.SIGINT, signal.SIGTERM:
    signal.signal(number, lambda number, _: os.kill(pid, number))
if (code := int(replies.readline())) < 0:
    for number in signal.SIGINT, signal.SIGTERM:
        signal.signal(number, signal.SIG_DFL)
    os.kill(os.getpid(), -code)
os._exit(code)
