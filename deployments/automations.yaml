# Created for each job. $name is its name, and $pipeline the id of its pipeline's deployment.

# A flow run beats every 30 seconds. When its machine vanishes, nothing else would ever end it.
- name: "headrace: mark silent runs as crashed"
  trigger:
    type: event
    posture: Proactive
    match: {prefect.resource.id: prefect.flow-run.*}
    match_related: {prefect.resource.id: prefect.tag.headrace}
    after: [prefect.flow-run.heartbeat]
    expect:
      - prefect.flow-run.heartbeat
      - prefect.flow-run.Completed
      - prefect.flow-run.Failed
      - prefect.flow-run.Cancelled
      - prefect.flow-run.Crashed
    for_each: [prefect.resource.id]
    threshold: 1
    within: 90
  actions:
    - {type: change-flow-run-state, state: CRASHED, message: "No heartbeat for 90 seconds."}

# Only a run that had started is continued, so a worker that cannot start any does not cause a loop.
- name: "headrace: continue $name after a crash"
  trigger:
    type: event
    posture: Reactive
    match: {prefect.resource.id: prefect.flow-run.*}
    match_related: {prefect.resource.id: prefect.deployment.$pipeline}
    after: [prefect.flow-run.Running]
    expect: [prefect.flow-run.Crashed]
    for_each: [prefect.resource.id]
    threshold: 1
    within: 7776000 # 90 days, for the longest run
  actions:
    - {type: run-deployment, source: selected, deployment_id: $pipeline}
