"""Adds to a counter in a pymongo transaction that a Lockstead lock fences.

CATALOG_TOKEN=… python examples/fenced_transaction.py http://127.0.0.1:7070 mongodb://127.0.0.1
"""

import json
import os
import sys
from typing import Any
from urllib.request import Request, urlopen

from pymongo import MongoClient
from pymongo.client_session import ClientSession


def post(server: str, route: str, body: dict[str, Any]) -> Any:
    """Calls a route of the service `catalog`. Any refusal is an HTTPError."""
    headers = {
        "Authorization": f"Bearer {os.environ['CATALOG_TOKEN']}",
        "Content-Type": "application/json",
    }
    request = Request(
        f"{server}/v1/catalog/{route}", json.dumps(body).encode(), headers
    )
    with urlopen(request) as reply:
        return json.loads(reply.read() or "null")


def fence_statement(server: str, fence: str, session: ClientSession) -> Any:
    """The statement for this session's next transaction."""
    session_id = session.session_id["id"].hex()
    return post(server, "driver-fence", {"fence": fence, "session": session_id})


def main(server: str, mongodb: str) -> None:
    client: MongoClient[dict[str, Any]] = MongoClient(mongodb)
    # Work that can outlast the grant's renew_after_ms must also POST to /renew meanwhile.
    grant = post(server, "locks/counter/acquire", {"wait_ms": 60_000})
    try:
        with client.start_session() as session:
            statement = fence_statement(server, grant["fence"], session)

            def add_one(session: ClientSession) -> None:
                # This fails with the statement's refusal_code once the lock has passed on.
                client[statement["database"]].command(
                    statement["command"], session=session
                )
                client.shop.counters.update_one(
                    {"_id": "visits"},
                    {"$inc": {"count": 1}},
                    upsert=True,
                    session=session,
                )

            session.with_transaction(add_one)
    finally:
        post(server, "locks/counter/release", {"token": grant["token"]})


if __name__ == "__main__":
    main(*sys.argv[1:])
