#!/usr/bin/env python3
"""Ask tokend about the token on stdin: verify.py [SCOPE]..."""

import http.client
import json
import socket
import sys


def verify(secret, token_id="", scopes=(), path="/run/tokend/tokend.sock"):
    """Return the verdict, whose "valid" is True or False. Raise if there is none."""
    with socket.socket(socket.AF_UNIX) as sock:
        sock.settimeout(30)
        sock.connect(path)
        daemon = http.client.HTTPConnection("tokend")
        daemon.sock = sock
        request = {"id": token_id, "secret": secret, "scopes": list(scopes)}
        daemon.request("POST", "/v1/verify", json.dumps(request), {"Content-Type": "application/json"})
        reply = daemon.getresponse()
        body = reply.read().decode()
    if reply.status not in (200, 401, 403):
        raise ConnectionError(f"tokend answered {reply.status}: {body}")
    return json.loads(body)


if __name__ == "__main__":
    try:
        verdict = verify(sys.stdin.readline().rstrip("\r\n"), scopes=sys.argv[1:])
    except (OSError, http.client.HTTPException) as error:
        print("could not check:", error, file=sys.stderr)
        sys.exit(3)
    if not verdict["valid"]:
        sys.exit("refused: " + verdict["reason"])
    print(verdict["id"])
