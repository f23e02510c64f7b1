"""The review page. It serves nothing but its file's rows, and their photos as fresh JPEGs."""

import logging
from typing import Any

from flask import Flask, Response, abort, request, url_for

from osct_plugin import limits
from osct_plugin.errors import UserError
from osct_plugin.pages import TEMPLATES, thumbnail
from osct_plugin.review.answers import ChangedError, Review
from osct_plugin.serving import guarded_app

logger = logging.getLogger(__name__)

LARGEST_REQUEST = 16 * limits.CHARACTERS_IN_A_TEXT
PHOTO_SIDE = 1280


def create_app(review: Review, host: str) -> Flask:
    app = guarded_app(host, LARGEST_REQUEST, "review.js")

    @app.get("/")
    def page() -> str:
        row = review.show(request.args.get("row", ""))
        row = row or review.show(review.next_after(request.args.get("after")) or "")
        done, total, unread = review.counts()
        return TEMPLATES.get_template("review.html").render(
            file=review.name, row=row, done=done, total=total, unread=unread
        )

    @app.get("/photo/<key>")
    def photo(key: str) -> Response:
        row = review.show(key) or abort(404, "There is no such photo.")
        return Response(thumbnail(review.paths(row), PHOTO_SIDE), mimetype="image/jpeg")

    @app.post("/answer")
    def answer() -> tuple[dict[str, Any], int]:
        sent = request.get_json()
        parts = [sent.get(name) for name in ("row", "seen", "text")] if isinstance(sent, dict) else [None]
        if not all(isinstance(part, str) for part in parts):
            abort(400, "An answer needs a row, the text that was seen, and the new text.")
        try:
            review.answer(sent["row"], sent["seen"], sent["text"])
        except ChangedError as change:
            return {"changed": str(change)}, 409
        except UserError as error:
            return {"problem": str(error)}, 422
        return {"next": url_for("page", after=sent["row"])}, 200

    @app.errorhandler(UserError)
    def unreadable(error: UserError) -> Response:
        logger.error("%s", error)
        return Response(str(error), 503, mimetype="text/plain")

    return app
