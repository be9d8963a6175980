"""The page's markup, as a Jinja template. It has no script and loads nothing."""

TEMPLATE = """\
<!doctype html>
<html lang="en">
<head>
<meta charset="utf-8">
<meta name="viewport" content="width=device-width, initial-scale=1">
<meta http-equiv="Content-Security-Policy"
      content="default-src 'none'; img-src data:; style-src 'unsafe-inline'">
<title>{{ name }}: run report</title>
<style>
body { font: 14px/1.45 system-ui, sans-serif; color: #1d2430; background: #fff;
       max-width: 1080px; margin: 20px auto; padding: 0 16px }
h1 { font-size: 22px; margin: 0; overflow-wrap: anywhere }
h2 { font-size: 16px; margin: 24px 0 8px; padding-top: 10px; border-top: 1px solid #dde2e8 }
p, dt, th, del { color: #566070 }
p { margin: 4px 0 }
img { width: 100%; min-width: 760px; display: block }
dl { display: flex; flex-wrap: wrap; gap: 8px 40px; margin: 14px 0 }
dd { font-size: 24px; font-weight: 600; margin: 0 }
table { border-collapse: collapse; width: 100%; font-variant-numeric: tabular-nums }
th { font-weight: 500 }
th, td { padding: 2px 10px; text-align: right; vertical-align: top; border-bottom: 1px solid #eef1f4 }
.words { text-align: left; white-space: nowrap }
.text, pre { text-align: left; white-space: pre-wrap; overflow-wrap: anywhere; min-width: 20em }
details td { white-space: nowrap }
details th, details td { padding: 2px 7px; vertical-align: bottom }
.wide { overflow-x: auto }
.changed { background: #fdf3dc }
.failure, .corruption, .error { color: #b42c2c }
.bar { width: 50%; vertical-align: middle }
.bar div { height: 10px; background: #cf3f3f }
.bar .useful { background: #7fbf9b }
del, ins { text-decoration: none }
ins { font-weight: 600 }
summary { cursor: pointer; padding: 5px 0; font-weight: 600 }
pre { background: #f5f7f9; padding: 12px }
</style>
</head>
<body>
{% macro picture(name, alt) %}
<div class="wide"><img src="{{ charts[name] }}" alt="{{ alt }}"></div>
{% endmacro %}
{% macro share(label, seconds, class="") %}
{% set part = seconds / goodput.wall %}
<tr><td class="words">{{ label }}</td><td>{{ seconds | duration }}</td><td>{{ part | percent }}</td>
<td class="bar"><div class="{{ class }}" style="width: {{ part | percent }}"></div></td></tr>
{% endmacro %}
<h1>{{ name }}</h1>
<p>
{% if run.launches %}Launched {{ run.launches[0] | date }}. {% endif %}
{% if run.end %}
<span{% if run.end.status == "error" %} class="error"{% endif %}>Status: {{ run.end.status }}.</span>
{% else %}No end is logged: the run is still going, or was killed.{% endif %}
{% if run.unreadable %}
 <span class="error">Unreadable lines of the log, left out: {{ run.unreadable }}.</span>
{% endif %}
</p>
<dl>
{% if run.last_step %}<div><dt>Goodput</dt><dd>{{ goodput.fraction | percent }}</dd></div>{% endif %}
<div><dt>Steps</dt><dd>{{ "{:,}".format(run.step) }}</dd></div>
{% if run.last_step and run.last_step.loss is not none %}
<div><dt>Last loss</dt><dd>{{ "%.4g" % run.last_step.loss }}</dd></div>
{% endif %}
<div><dt>Wall time</dt><dd>{{ goodput.wall | duration }}</dd></div>
<div><dt>Failures</dt><dd>{{ run.failures | length }}</dd></div>
<div><dt>Launches</dt><dd>{{ run.launches | length }}</dd></div>
</dl>
{% if "progress" in charts %}
{{ picture("progress", "Loss by step and throughput over time, with failures marked") }}
{% else %}
<p>No step has committed yet.</p>
{% endif %}
{% if goodput.wall %}
<h2>Timeline</h2>
{{ picture("timeline", "The state of the job and of each rank over time") }}
<h2>Goodput and lost time</h2>
<p>Useful time is what the healthy job would have needed for the steps that were kept.
{% if goodput.estimated %}Part of this run had no healthy step, so its pace is an estimate.{% endif %}</p>
<div class="wide"><table>
{{ share("Useful", goodput.useful, "useful") }}
{% for cause, label in causes.items() %}{{ share(label, goodput.lost[cause]) }}{% endfor %}
</table></div>
{% endif %}
{% if changes %}
<h2>Shards and experts</h2>
<p>Units held by each rank, summed over layers.
{% if changes | length < run.layouts.count %}
Shown: the first and {{ changes | length - 1 }} of the latest among {{ run.layouts.count }} layouts.
{% endif %}</p>
{% set opened = (changes | selectattr("regrouped") | list or changes[:1])[-2:] %}
{% for change in changes %}
<details{% if change in opened %} open{% endif %}><summary>{{ change.title }}</summary>
<div class="wide"><table>
<tr><th>Rank</th>{% for column in change.columns %}<th>{{ column }}</th>{% endfor %}</tr>
{% for rank, cells in change.rows.items() %}
<tr><th>{{ rank }}</th>
{%- for old, new in cells %}
{% if old == new %}<td>{{ new }}</td>
{%- else %}<td class="changed"><del>{{ old }}</del> → <ins>{{ new }}</ins></td>{% endif %}
{% endfor %}</tr>
{% endfor %}
</table></div>
{% for loan in change.loans %}<p>{{ loan }}</p>
{% endfor %}
{% if change.ranks_left_out %}<p>{{ change.ranks_left_out }} more ranks are not shown.</p>{% endif %}
</details>
{% endfor %}
{% endif %}
{% if "load" in charts %}
<h2>Expert load</h2>
{{ picture("load", "Tokens for each expert and layer, and the imbalance by step") }}
{% endif %}
{% if "split" in charts %}
<h2>Inside a step</h2>
{{ picture("split", "Seconds a step spent on compute, communication, data, the optimizer and a pipeline's bubble") }}
{% endif %}
{% if incidents %}
<h2>Events</h2>
{% if incidents | length < run.incidents.count %}
<p>Shown: {{ incidents | length }} of the latest among {{ run.incidents.count }} events.</p>
{% endif %}
<div class="wide"><table>
<tr><th class="words">Time</th><th>Step</th><th>Rank</th><th class="words">Event</th>
<th class="text">Detail</th><th>Next commit after</th></tr>
{% for each in incidents %}
<tr class="{{ each.kind }}"><td class="words">{{ each.time | date }}</td><td>{{ each.step }}</td>
<td>{{ each.rank }}</td><td class="words">{{ each.kind }}</td><td class="text">{{ each.text }}</td>
<td>{% if each.stall is not none %}{{ each.stall | duration }}{% endif %}</td></tr>
{% endfor %}
</table></div>
{% endif %}
{% if config %}
<h2>Config</h2>
<details><summary>config.yaml</summary><pre>{{ config }}</pre></details>
{% endif %}
</body>
</html>
"""
