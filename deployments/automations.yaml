# Created for each job. $name is its name, and $pipeline the id of its pipeline's deployment.

# A deployment's run and its subflows beat every 30 seconds. When their machine vanishes, nothing else would
# ever end them.
- name: "headrace: mark silent runs as crashed"
  trigger:
    type: event
    posture: Proactive
    match: {prefect.resource.id: prefect.flow-run.*}
    match_related: &ours {prefect.resource.id: prefect.tag.headrace}
    after: [prefect.flow-run.heartbeat]
    expect: [prefect.flow-run.*] # another heartbeat, or a state of any name
    for_each: [prefect.resource.id]
    threshold: 1
    within: 90
  actions:
    - {type: change-flow-run-state, state: CRASHED, message: "No heartbeat for 90 seconds."}

# After the server has been away, the automation above may also mark the runs that are alive.
- name: "headrace: revive runs that beat again"
  trigger:
    type: event
    posture: Reactive
    match: {prefect.resource.id: prefect.flow-run.*}
    match_related: *ours
    after: [prefect.flow-run.Crashed]
    expect: [prefect.flow-run.heartbeat]
    for_each: [prefect.resource.id]
    threshold: 1
    within: 3600
  actions:
    - {type: change-flow-run-state, state: RUNNING, message: "Its heartbeat is back.", force: true}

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
