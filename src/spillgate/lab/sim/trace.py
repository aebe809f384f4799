class ScenarioError(Exception): ...


def read_trace(t):
    import csv, numpy as np, datetime

    rows = list(csv.DictReader(open(t.file)))
    ts = np.array([datetime.datetime.fromisoformat(r["TIMESTAMP"]).timestamp() for r in rows])
    return ts - ts[0], np.array([float(r[t.work]) for r in rows]) * t.work_scale
