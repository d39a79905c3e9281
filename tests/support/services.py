"""Commands that keep running, and what the two servers say through their REST interfaces."""

import re
import signal
import threading
import time

import httpx

from support.cli import Command


class Service(Command):
    """Its output is read as it comes, so that a test can wait for a line and no pipe fills up."""

    def __init__(self, *arguments, **options):
        super().__init__(*arguments, **options)
        self._lines = []
        for stream in (self.process.stdout, self.process.stderr):
            threading.Thread(target=self._read, args=(stream,), daemon=True).start()

    def _read(self, stream):
        with stream:
            for line in stream:
                self._lines.append(line)

    def _close_pipes(self):
        """Each reader closes its own, once it has read the last line."""

    @property
    def output(self):
        return "".join(self._lines)

    def until(self, condition, seconds=240):
        """Wait for something that this service should bring about, and no longer than it lives."""
        deadline = time.monotonic() + seconds
        while not (value := condition()):
            if self.process.poll() is not None:
                deadline = min(deadline, time.monotonic() + 2)  # its last lines may still be in the pipe
            assert time.monotonic() < deadline, self.output
            time.sleep(0.5)  # each question costs a server time that the run could use
        return value

    def says(self, pattern):
        return self.until(lambda: re.search(pattern, self.output))

    def stop(self, number=signal.SIGINT, status=0):
        self.process.send_signal(number)
        assert self.process.wait(60) == status, self.output
        self.assert_nothing_left()

    def servers(self):
        return Prefect(self.says(r"Prefect +(http\S+)")[1]), Mlflow(self.says(r"MLflow +(http\S+)")[1])


class _Patient(httpx.HTTPTransport):
    """Prefect answers 503 while its SQLite is locked, and its own client then asks again."""

    def handle_request(self, request):
        for _ in range(20):
            if (answer := super().handle_request(request)).status_code != 503:
                return answer
            answer.close()
            time.sleep(0.5)
        return super().handle_request(request)


class Prefect:
    def __init__(self, url):
        self.url = url
        self._http = httpx.Client(base_url=f"{url}/api", timeout=60, trust_env=False, transport=_Patient())

    def get(self, path):
        return self._http.get(path).raise_for_status().json()

    def post(self, path, **body):
        answer = self._http.post(path, json=body).raise_for_status()
        return answer.json() if answer.content else None

    def deployment(self, name):
        return self.get(f"/deployments/name/{name}")

    def start(self, deployment, due=None, name=None, **parameters):
        state = {"type": "SCHEDULED", "state_details": {"scheduled_time": due}}
        body = {"parameters": parameters, "state": state} | ({"name": name} if name else {})
        return self.post(f"/deployments/{deployment['id']}/create_flow_run", **body)["id"]

    def press(self, button, run_id):
        """Send what the UI does for a button on a run's page."""
        states = {
            "Cancel": {"type": "CANCELLING", "name": "Cancelling"},
            "Pause": {"type": "PAUSED", "name": "Suspended", "state_details": {"pause_reschedule": True}},
        }
        if button == "Delete":
            self._http.delete(f"/flow_runs/{run_id}").raise_for_status()
        elif button == "Resume":
            self.post(f"/flow_runs/{run_id}/resume")
        else:
            self.post(f"/flow_runs/{run_id}/set_state", state=states[button], force=True)

    def logs(self, run_id):
        found = self.post("/logs/filter", logs={"flow_run_id": {"any_": [run_id]}}, sort="TIMESTAMP_ASC")
        return [log["message"] for log in found]

    def run(self, run_id):
        return self.get(f"/flow_runs/{run_id}")

    def ended(self, run_id):
        run = self.run(run_id)
        return run if run["state_type"] in ("COMPLETED", "FAILED", "CRASHED", "CANCELLED") else None

    def runs(self, deployment, *states):
        wanted = {"deployment_id": {"any_": [deployment["id"]]}, "state": {"type": {"any_": states}}}
        return self.post("/flow_runs/filter", flow_runs=wanted, sort="EXPECTED_START_TIME_ASC")

    def tasks(self, run_id):
        found = self.post("/task_runs/filter", flow_runs={"id": {"any_": [run_id]}}, sort="EXPECTED_START_TIME_ASC")
        return {task["name"]: task["state_name"] for task in found}

    def artifacts(self, run_id):
        """By kind, which is what follows the job's name in the key."""
        found = self.post("/artifacts/filter", flow_runs={"id": {"any_": [run_id]}})
        return {artifact["key"].partition("-")[2]: artifact["data"] for artifact in found if artifact["key"]}


class Mlflow:
    def __init__(self, url):
        self.url = url
        self._http = httpx.Client(base_url=url, timeout=60, trust_env=False)

    def get(self, path, **query):
        return self._http.get(f"/api/2.0/mlflow/{path}", params=query).raise_for_status().json()

    def run(self, run_id):
        """Its info, with `params`, `metrics` and `tags` as dicts."""
        run = self.get("runs/get", run_id=run_id)["run"]
        kinds = ("params", "metrics", "tags")
        return run["info"] | {kind: {e["key"]: e["value"] for e in run["data"].get(kind, [])} for kind in kinds}

    def run_of(self, flow_run_id):
        experiments = [
            found["experiment_id"] for found in self.get("experiments/search", max_results=99)["experiments"]
        ]
        query = {"experiment_ids": experiments, "filter": f"tags.`prefect.flow_run_id` = '{flow_run_id}'"}
        found = self._http.post("/api/2.0/mlflow/runs/search", json=query).raise_for_status().json().get("runs")
        return self.run(found[0]["info"]["run_id"]) if found else None

    def artifact(self, run_id, path):
        return self._http.get("/get-artifact", params={"run_id": run_id, "path": path}).raise_for_status().content

    def aliases(self, name):
        model = self.get("registered-models/get", name=name)["registered_model"]
        return {alias["alias"]: int(alias["version"]) for alias in model.get("aliases", [])}
