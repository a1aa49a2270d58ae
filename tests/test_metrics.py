import json
import re
import shutil
import subprocess
from contextlib import suppress
from urllib.parse import urlencode
from urllib.request import ProxyHandler, build_opener

import pytest
from helpers import ROOT, by_another_tool, cli, eventually, lacking, start_cli
from prometheus_client.parser import text_string_to_metric_families

from ckpttui.support.text import MIB

ALERTS = ROOT / "docs/alerts.yml"


@pytest.fixture
def prometheus_installed():
    if not (shutil.which("prometheus") and shutil.which("promtool")):
        lacking("needs prometheus and promtool on PATH")


def test_the_textfile_has_states_sizes_and_counts_and_takes_no_step(rig, tmp_path):
    frozen, locked = rig.start(16), rig.start()
    cli("freeze", frozen.pid)
    by_another_tool(locked.pid, "lock")
    cli("metrics", "--textfile", tmp_path / "ckpttui.prom")
    families = list(text_string_to_metric_families((tmp_path / "ckpttui.prom").read_text()))

    def value(name, **labels):
        samples = (each for family in families for each in family.samples)
        wanted = (each for each in samples if each.name == f"ckpttui_{name}")
        (found,) = (each.value for each in wanted if labels.items() <= each.labels.items())
        return found

    assert value("processes", state="locked") == value("simulated") == 1
    assert value("process_frozen_bytes", pid=str(frozen.pid)) == 16 * MIB
    assert value("process_frozen_seconds") > 0
    assert value("process_alarm", pid=str(locked.pid), alarm="left locked") == 1
    assert value("transition_seconds_count", goal="freeze", outcome="done") == 1
    assert value("transition_seconds_sum") > 0
    assert locked.order("report")["steps"] == ["lock"]
    page = (ROOT / "docs/metrics.md").read_text()
    assert [family.name for family in families if family.name not in page] == []


def test_a_real_prometheus_scrapes_it_and_raises_the_alert(rig, tmp_path, prometheus_installed):
    def started(process):
        rig.cleanup.enter_context(process)
        rig.cleanup.callback(process.kill)
        return process

    def alerts():
        url = f"http://{address}/api/v1/query?{urlencode({'query': 'ALERTS'})}"
        with suppress(OSError), build_opener(ProxyHandler({})).open(url) as answer:
            return [each["metric"] for each in json.load(answer)["data"]["result"]]

    job = rig.start()
    by_another_tool(job.pid, "lock")
    exporter = started(start_cli("metrics", "--port", 0))
    port = re.search(r"http://127\.0\.0\.1:(\d+)/", exporter.stderr.readline())[1]
    assert "Cannot listen" in cli("metrics", "--port", port, code=1).stderr
    settings = {
        "global": {"scrape_interval": "1s", "evaluation_interval": "1s"},
        "rule_files": [str(ALERTS)],
        "scrape_configs": [
            {"job_name": "ckpttui", "static_configs": [{"targets": [f"127.0.0.1:{port}"]}]}
        ],
    }
    (tmp_path / "prometheus.yml").write_text(json.dumps(settings))
    flags = ("--config.file=prometheus.yml", "--storage.tsdb.path=data")
    line = ["prometheus", *flags, "--web.listen-address=127.0.0.1:0"]
    server = started(subprocess.Popen(line, cwd=tmp_path, stderr=subprocess.PIPE, text=True))
    listening = next(each for each in server.stderr if "Listening on" in each)
    address = re.search(r"127\.0\.0\.1:\d+", listening)[0]
    (alert,) = eventually(alerts)
    assert (alert["alertname"], alert["pid"]) == ("CudaProcessLeftLocked", str(job.pid))


def test_the_documented_alerts_fire_in_time_and_no_sooner(tmp_path, prometheus_installed):
    def firing(at):
        query = 'count(ALERTS{alertstate="firing"}) or vector(0)'
        return {"expr": query, "eval_time": at[0], "exp_samples": [{"value": at[1]}]}

    series = (
        'ckpttui_process_alarm{alarm="left locked"}',
        'ckpttui_process_alarm{alarm="stranded"}',
        'ckpttui_process_state{state="checkpointed"}',
        'ckpttui_process_state{state="running"}',
        "ckpttui_process_queued_seconds",
        "ckpttui_process_waiting",
    )
    test = {
        "interval": "1m",
        "input_series": [{"series": each, "values": "1+0x400"} for each in series],
        "promql_expr_test": list(
            map(firing, [("1m", 1), ("9m", 2), ("11m", 3), ("5h", 4), ("370m", 5)])
        ),
    }
    (tmp_path / "test.yml").write_text(json.dumps({"rule_files": [str(ALERTS)], "tests": [test]}))
    done = subprocess.run(["promtool", "test", "rules", "test.yml"], cwd=tmp_path)
    assert done.returncode == 0
