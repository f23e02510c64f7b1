"""The local server of the rating and review pages, and its guards."""

import logging
import socket
from contextlib import suppress

import waitress
from flask import Flask, Response, abort, request

from osct_plugin.errors import UserError, require
from osct_plugin.pages import TEMPLATES

LOOPBACK = ("127.0.0.1", "localhost")


def guarded_app(host: str, largest_request: int, script: str) -> Flask:
    """`script` is the template that its page loads."""
    app = Flask(__name__, static_folder=None)
    # On loopback, refusing other names keeps out a web site whose own name has been pointed at this machine.
    app.config.update(
        MAX_CONTENT_LENGTH=largest_request, TRUSTED_HOSTS=LOOPBACK if host in LOOPBACK else None
    )

    @app.before_request
    def refuse_other_sites() -> None:
        if request.origin and request.origin.partition("://")[2] != request.host:
            abort(403, "Answers come from osct's own page alone.")

    @app.get(f"/{script}")
    def own_script() -> Response:
        return Response(TEMPLATES.get_template(script).render(), mimetype="text/javascript")

    @app.after_request
    def guard(response: Response) -> Response:
        # Other photos may be served at this address later.
        response.headers.update(
            {
                "Cache-Control": "no-store",
                "X-Frame-Options": "DENY",
                "X-Content-Type-Options": "nosniff",
                "Cross-Origin-Resource-Policy": "same-origin",
            }
        )
        return response

    return app


def serve(app: Flask, host: str, port: int, invitation: str) -> None:
    """Print the address after `invitation`, and serve until Ctrl-C."""
    logging.getLogger("waitress.queue").setLevel(logging.ERROR)
    try:
        require(port < 2**16, "--port is at most 65535.")
        largest = app.config["MAX_CONTENT_LENGTH"]
        server = waitress.create_server(app, host=host, port=port, max_request_body_size=largest)
    except (OSError, ValueError) as error:
        raise UserError(f"Cannot listen on {host}:{port}: {error}. Try another --port or --host.") from error
    name = socket.gethostname() if host == "0.0.0.0" else host
    print(f"{invitation} http://{name}:{getattr(server, 'effective_port', port)}/", flush=True)
    with suppress(KeyboardInterrupt):
        server.run()
