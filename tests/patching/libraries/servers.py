"""Loopback servers for protocols other than plain HTTP. Each can leave a client waiting."""

from tests.integrations.slow_server import SlowServer, numbered


class MemcachedServer(SlowServer):
    """It never answers for the key `stall`. Any other key is a number, and holds `numbered`."""

    @property
    def address(self):
        return "127.0.0.1", self.port

    def _serve(self, sock):
        with sock.makefile("rb") as lines:
            for line in lines:
                self.requests.append(line)
                if (key := line.split()[1]) == b"stall":
                    return self._stall(sock)
                value = numbered(int(key)).encode()
                sock.sendall(b"VALUE %b 0 %d\r\n%b\r\nEND\r\n" % (key, len(value), value))
