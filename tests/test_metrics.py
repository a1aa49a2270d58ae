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
from sharers import claimed, sharing

from ckpttui.support.text import MIB

ALERTS = ROOT / "docs/alerts.yml"


@pytest.fixture
def prometheus_installed():
    if not (shutil.which("prometheus") and shutil.which("promtool")):
        lacking("needs prometheus and promtool on PATH")


def assert_rules_pass(directory, test):
    (directory / "test.yml").write_text(json.dumps({"rule_files": [str(ALERTS)], "tests": [test]}))
    done = subprocess.run(["promtool", "test", "rules", "test.yml"], cwd=directory)
    assert done.returncode == 0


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
    assert_rules_pass(tmp_path, test)


@pytest.mark.parametrize(
    ("asleep", "without_sharer", "alert"),
    [
        ("2+0x30", "0+0x30", None),
        ("2 0+0x30", "0 2+0x30", "CudaSleepersWithoutSharer"),
        ("2 2 stale", "0 0 stale", "CudaSleepersOutOfSight"),
        ("0 0 stale", "2 2 stale", "CudaSleepersOutOfSight"),
        ("2 0 stale", "0 0 stale", None),  # it woke them before it went
    ],
)
def test_sleepers_with_no_sharer_raise_an_alert(
    tmp_path, prometheus_installed, asleep, without_sharer, alert
):
    series = {"ckpttui_sleepers": asleep, "ckpttui_sleepers_without_sharer": without_sharer}
    check = {
        "expr": 'count by (alertname) (ALERTS{alertstate="firing"})',
        "eval_time": "20m",
        "exp_samples": [{"labels": f'{{alertname="{alert}"}}', "value": 1}] if alert else [],
    }
    test = {
        "interval": "1m",
        "input_series": [
            {"series": f'{k}{{instance="a"}}', "values": x} for k, x in series.items()
        ],
        "promql_expr_test": [check],
    }
    assert_rules_pass(tmp_path, test)


def test_every_panel_of_the_dashboard_has_figures_for_two_nodes(
    rig, tmp_path, prometheus_installed
):
    """It gets the exporter's own series, each rising, with a pod's name added."""
    job = rig.start()
    with sharing("--all") as sharer:
        sharer.await_status("awake", job.pid)
        claimed(rig, job)
        lines = cli("metrics", "--once").stdout.splitlines()
    names = [line.rpartition(" ")[0] for line in lines if not line.startswith("#")]
    names.append(f'ckpttui_process_pod{{pid="{job.pid}",name="ml/chat"}}')
    series = [
        {"series": f'{name}{{instance="{node}",{labels or "}"}', "values": "1+1x10"}
        for name, _, labels in (each.partition("{") for each in names)
        for node in "ab"
    ]
    panels = json.loads((ROOT / "deploy/dashboard.json").read_text())["panels"]
    checks = [
        {
            "expr": f"count({query}) == bool {1 if panel['type'] == 'stat' else 2}",
            "eval_time": "9m",
            "exp_samples": [{"value": 1}],
        }
        for panel in panels
        for target in panel["targets"]
        for query in [target["expr"].replace("$node", ".*").replace("$__rate_interval", "5m")]
    ]
    assert_rules_pass(
        tmp_path, {"interval": "1m", "input_series": series, "promql_expr_test": checks}
    )
