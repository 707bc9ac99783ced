"""Writes the dashboards with Grafana's Foundation SDK: `python manifests/monitoring/build_dashboards.py`."""

import re
from pathlib import Path
from string import ascii_uppercase
from typing import Any

from grafana_foundation_sdk.builders import bargauge, common, dashboard, prometheus, stat, timeseries
from grafana_foundation_sdk.cog.encoder import JSONEncoder
from grafana_foundation_sdk.models import common as styles
from grafana_foundation_sdk.models import dashboard as models

OUTPUT_DIRECTORY = Path(__file__).with_name("dashboards")
DATA_SOURCE = models.DataSourceRef(type_val="prometheus", uid="${datasource}")
SITE_MATCHER = 'site=~"$site"'


def format_rate(series: str, by: str) -> str:
    return f"sum by ({by}) (rate(otoflow_{series}[$__rate_interval]))"


def format_increase(series: str, by: str = "", time_range: str = "$__range") -> str:
    return f"sum by ({by}) (increase(otoflow_{series}[{time_range}]))"


def format_ratio(numerator: str, denominator: str, by: str = "", time_range: str = "$__range") -> str:
    """Return the PromQL of a ratio, which is empty instead of NaN while `denominator` is zero."""
    return (
        f"{format_increase(numerator, by, time_range)} / ({format_increase(denominator, by, time_range)} > 0)"
    )


def format_quantile(level: float, histogram: str, by: str) -> str:
    return f"histogram_quantile({level}, {format_rate(f'{histogram}_bucket', f'le, {by}')})"


def build_panel(
    panel_module: Any, title: str, description: str, unit: str, queries: dict[str, str], width: int
) -> Any:
    """Return a panel builder. `queries` maps each legend to its PromQL."""
    builder = (
        panel_module.Panel()
        .title(title)
        .description(description)
        .unit(unit)
        .datasource(DATA_SOURCE)
        .span(width)
    )
    for letter, (legend, expression) in zip(ascii_uppercase, queries.items(), strict=False):
        query = prometheus.Dataquery().ref_id(letter).expr(expression).legend_format(legend)
        builder.with_target(query.range() if panel_module is timeseries else query.instant())
    return builder.thresholds(build_thresholds("blue"))


def build_thresholds(base_color: str, *rest: tuple[float, str]) -> dashboard.ThresholdsConfig:
    levels = [models.Threshold(value, colour) for value, colour in ((None, base_color), *rest)]
    return dashboard.ThresholdsConfig().mode(models.ThresholdsMode.ABSOLUTE).steps(levels)


def build_latest_value_options() -> common.ReduceDataOptions:
    return common.ReduceDataOptions().calcs(["lastNotNull"])


def build_time_series(
    title: str, description: str, unit: str, queries: dict[str, str], width: int = 12
) -> timeseries.Panel:
    legend = common.VizLegendOptions().show_legend(True).display_mode(styles.LegendDisplayMode.LIST)
    return build_panel(timeseries, title, description, unit, queries, width).height(8).min(0).legend(legend)


def build_stat_panel(
    title: str, description: str, unit: str, queries: dict[str, str], width: int = 6
) -> stat.Panel:
    builder = build_panel(stat, title, description, unit, queries, width)
    return (
        builder.height(4)
        .graph_mode(styles.BigValueGraphMode.NONE)
        .reduce_options(build_latest_value_options())
    )


def build_name_panel(title: str, description: str, queries: dict[str, str], width: int = 6) -> stat.Panel:
    return build_stat_panel(title, description, "none", queries, width).text_mode(
        styles.BigValueTextMode.NAME
    )


def build_bar_gauge(
    title: str, description: str, unit: str, queries: dict[str, str], width: int = 12
) -> bargauge.Panel:
    builder = (
        build_panel(bargauge, title, description, unit, queries, width)
        .height(8)
        .min(0)
        .reduce_options(build_latest_value_options())
    )
    # Grafana leaves a lone bar unnamed unless it has a display name.
    builder.display_name(re.sub(r"{{(\w+)}}", r"${__field.labels.\1}", next(iter(queries))))
    return builder.orientation(styles.VizOrientation.HORIZONTAL).display_mode(
        styles.BarGaugeDisplayMode.BASIC
    )


def build_dashboard(name: str, site_metric: str, time_range: str, panels: list[Any]) -> models.Dashboard:
    """Return a dashboard whose site variable lists the `site` labels of `site_metric`."""
    sites = (
        dashboard.QueryVariable("site").datasource(DATA_SOURCE).query(f"label_values({site_metric}, site)")
    )
    sites.multi(True).include_all(True).all_value(".*").refresh(models.VariableRefresh.ON_TIME_RANGE_CHANGED)
    builder = (
        dashboard.Dashboard(f"otoflow: {name}")
        .uid(f"otoflow-{name}")
        .tags(["otoflow"])
        .refresh("30s")
        .time(f"now-{time_range}", "now")
        .tooltip(models.DashboardCursorSync.CROSSHAIR)
        .link(dashboard.DashboardLink("otoflow").type(models.DashboardLinkType.DASHBOARDS).tags(["otoflow"]))
        .with_variable(dashboard.DatasourceVariable("datasource").type("prometheus"))
        .with_variable(sites)
    )
    for panel_id, panel_builder in enumerate(panels, 1):
        builder.with_panel(panel_builder.id(panel_id))
    return builder.build()


def build_serving_panels() -> list[Any]:
    images = f"images_total{{{SITE_MATCHER}}}"
    feedback = f"feedback_total{{{SITE_MATCHER}}}"
    agreed = f'feedback_total{{{SITE_MATCHER}, verdict="agreed"}}'
    reviews = f"reviews_total{{{SITE_MATCHER}}}"
    confirmed = 'feedback_labels_total{outcome="confirmed"}'
    return [
        build_name_panel(
            "Model version", "Two during a rollout.", {"{{version}}": "max by (version) (otoflow_model_info)"}
        ),
        build_stat_panel(
            "Images", "Answered in the time range.", "short", {"images": format_increase(images)}
        ).decimals(0),
        build_stat_panel(
            "Needs review", "Of those images.", "percentunit", {"flagged": format_ratio(reviews, images)}
        ),
        build_stat_panel(
            "Agreement",
            "Checked answers left as they were.",
            "percentunit",
            {"agreed": format_ratio(agreed, feedback)},
        ),
        build_time_series(
            "Images a second", "By calling site.", "short", {"{{site}}": format_rate(images, "site")}
        ),
        build_time_series(
            "Requests a second",
            "By protocol and status.",
            "reqps",
            {"{{protocol}} {{code}}": format_rate(f"requests_total{{{SITE_MATCHER}}}", "protocol, code")},
        ),
        build_time_series(
            "Request time",
            "All sites. It includes the upload, and every image of a batch.",
            "s",
            {
                f"{{{{protocol}}}} p{percentile}": format_quantile(
                    percentile / 100, "request_seconds", "protocol"
                )
                for percentile in (50, 95)
            },
        ),
        build_time_series(
            "Time in each stage, p95",
            "All sites, for one image.",
            "s",
            {"{{stage}}": format_quantile(0.95, "stage_seconds", "stage")},
        ),
        build_time_series(
            "Errors a second", "All sites.", "short", {"{{kind}}": format_rate("errors_total", "kind")}
        ),
        build_time_series(
            "Memory",
            "Of each replica.",
            "bytes",
            {"{{instance}}": "process_resident_memory_bytes and on (instance) otoflow_model_info"},
        ),
        build_bar_gauge(
            "Findings",
            "In the time range.",
            "short",
            {"{{label}}": format_increase(f"findings_total{{{SITE_MATCHER}}}", "label")},
        ).decimals(0),
        build_bar_gauge(
            "Reasons for review",
            "In the time range.",
            "short",
            {"{{reason}}": format_increase(reviews, "reason")},
        ).decimals(0),
        *(
            build_bar_gauge(
                title,
                f"All sites. {description}",
                "percentunit",
                {
                    "{{label}}": format_ratio(
                        confirmed, f'feedback_labels_total{{outcome=~"confirmed|{error_outcome}"}}', "label"
                    )
                },
            ).max(1)
            for title, description, error_outcome in (
                ("Live precision", "The share of the model's findings that clinicians kept.", "removed"),
                ("Live recall", "The share of clinicians' findings that the model had.", "added"),
            )
        ),
    ]


def build_drift_panels() -> list[Any]:
    images = f"images_total{{{SITE_MATCHER}}}"
    alert_thresholds = build_thresholds("green", (1, "red"))

    def create_score_panel(title: str, description: str, signals: str) -> timeseries.Panel:
        query = f'max by (site, signal) (otoflow_drift_score{{{SITE_MATCHER}, signal=~"{signals}"}})'
        line = common.GraphThresholdsStyleConfig().mode(styles.GraphThresholdsStyleMode.DASHED)
        builder = build_time_series(
            title, f"{description} Above 1 is drift.", "none", {"{{site}} {{signal}}": query}
        )
        return builder.thresholds(alert_thresholds).thresholds_style(line).axis_soft_max(1.2)

    verdicts = {
        "-1": models.ValueMappingResult(text="too little data", color="text"),
        "0": models.ValueMappingResult(text="steady", color="green"),
        "1": models.ValueMappingResult(text="drifted", color="red"),
    }
    status = (
        f"max by (site) (otoflow_drift_detected{{{SITE_MATCHER}}} or "
        f"otoflow_drift_enough_data{{{SITE_MATCHER}}} - 1)"
    )
    findings = (
        f"{format_increase(f'findings_total{{{SITE_MATCHER}}}', 'site, label', '6h')} / on "
        "(site) group_left ()"
    )
    return [
        build_stat_panel("Status", "See docs/runbook.md.", "none", {"{{site}}": status}, 12)
        .mappings([models.ValueMap(options=verdicts)])
        .text_mode(styles.BigValueTextMode.VALUE_AND_NAME),
        build_name_panel(
            "Compared with",
            "A site's own reference, the nearest one, or the baseline that an operator accepted.",
            {
                "{{site}}: {{reference}}": (
                    f"max by (site, reference) (otoflow_drift_reference_info{{{SITE_MATCHER}}})"
                )
            },
            12,
        ),
        create_score_panel("Embedding", "How the network represents the images.", "embedding"),
        create_score_panel("Focus and light", "Measured on the pixels.", "sharpness|brightness|contrast"),
        create_score_panel("Colour", "Red and blue, against green.", "redness|blueness"),
        create_score_panel(
            "Label rates", "The label that moved most, once a site has sent 50 ears.", "label_rates"
        ),
        build_time_series(
            "Share of images with each finding",
            "Over six hours.",
            "percentunit",
            {"{{site}} {{label}}": f"{findings} ({format_increase(images, 'site', '6h')} > 0)"},
        ),
        build_time_series(
            "Share of images flagged for review",
            "Over six hours.",
            "percentunit",
            {"{{site}}": format_ratio(f"reviews_total{{{SITE_MATCHER}}}", images, "site", "6h")},
        ),
        build_bar_gauge(
            "Ears in the window",
            "Frames of one ear count once. The window holds the latest 100.",
            "none",
            {"{{site}}": f"max by (site) (otoflow_drift_window_ears{{{SITE_MATCHER}}})"},
        ).max(100),
        build_bar_gauge(
            "Images behind each site's highest score",
            "The sample size that an alert would name.",
            "none",
            {
                "{{site}} {{signal}}": "max by (site, signal) "
                f"(otoflow_drift_sample_images and topk by (site) (1, otoflow_drift_score{{{SITE_MATCHER}}}))"
            },
        ),
    ]


def build_federation_panels() -> list[Any]:
    spent = f"max by (site) (otoflow_privacy_epsilon_spent{{{SITE_MATCHER}}})"
    budget = f"max by (site) (otoflow_privacy_epsilon_budget{{{SITE_MATCHER}}})"
    answered = f"max by (run, site) (otoflow_federation_site_round{{{SITE_MATCHER}}})"
    return [
        build_name_panel(
            "Runs",
            "The latest five.",
            {"{{run}}: {{state}}": "max by (run, state) (otoflow_federation_state) == 1"},
            12,
        ),
        build_stat_panel(
            "Since the last round",
            "Of any run.",
            "s",
            {"age": "time() - max(otoflow_federation_updated_timestamp_seconds)"},
        ),
        build_stat_panel(
            "Sites absent",
            "Asked in the latest run's last round, and silent.",
            "none",
            {
                "absent": "sum(max by (run, site) (otoflow_federation_site_absent) "
                "and on (run) topk(1, otoflow_federation_updated_timestamp_seconds))"
            },
        ).thresholds(build_thresholds("green", (1, "red"))),
        build_bar_gauge(
            "Privacy budget spent",
            "By the site's most exposed cohort of patients. Infinite after a run without privacy.",
            "percentunit",
            {"{{site}}": f"{spent} / {budget}"},
        )
        .max(1)
        .thresholds(build_thresholds("green", (0.9, "red"))),
        build_time_series(
            "ε", "Spent, and allowed.", "none", {"{{site}} spent": spent, "{{site}} budget": budget}
        ),
        build_bar_gauge(
            "Progress",
            "Rounds finished, of those planned.",
            "percentunit",
            {"{{run}}": "max by (run) (otoflow_federation_round / (otoflow_federation_rounds_planned > 0))"},
        ).max(1),
        build_time_series(
            "Latest round that each site answered",
            "A flat line is a site left behind.",
            "none",
            {"{{site}} {{run}}": answered},
        ),
    ]


def render_dashboards() -> dict[str, str]:
    """Return each dashboard's JSON text, by file name."""
    boards = (
        build_dashboard("serving", "otoflow_requests_total", "6h", build_serving_panels()),
        build_dashboard("drift", "otoflow_drift_enough_data", "24h", build_drift_panels()),
        build_dashboard("federation", "otoflow_privacy_epsilon_budget", "24h", build_federation_panels()),
    )
    encoder = JSONEncoder(sort_keys=True, indent=2, ensure_ascii=False)
    return {f"{model.uid}.json": encoder.encode(model) + "\n" for model in boards}


if __name__ == "__main__":
    for name, text in render_dashboards().items():
        (OUTPUT_DIRECTORY / name).write_text(text, encoding="utf-8")
