"""A WSGI app with the metrics and the status page."""

import time

import flask

from spillgate import Rule, Shedder
from spillgate.observe import prometheus
from spillgate.observe.status import StatusPage
from spillgate.server.wsgi import ShedMiddleware

app, shedder = flask.Flask(__name__), Shedder(limit=1, max_wait=0)
app.add_url_rule("/rpc", "rpc", lambda: str(time.sleep(flask.request.json["seconds"])), methods=["POST"])
prometheus.export(shedder)
pages = {"/metrics": prometheus.metrics_wsgi_app(), "/spillgate": StatusPage(shedder).wsgi}
app.wsgi_app = ShedMiddleware(
    app.wsgi_app, shedder=shedder, pages=pages, rules={"/rpc": Rule(route_by="method")}
)
