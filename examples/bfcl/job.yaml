# Teaches a small model to call a tool, or to say that none fits, on requests from the Berkeley Function Calling
# Leaderboard (Patil et al., Apache-2.0). It trains on the leaderboard's own data, so its scores are no entry there.
name: bfcl
kind: chat
model: HuggingFaceTB/SmolLM2-135M-Instruct
chat_template: chatml.jinja
seq_len: 1024
sources:
  - name: simple
    path: https://raw.githubusercontent.com/ShishirPatil/gorilla/6ea57973c7a6097fd7c5915698c54c17c5b1b6c8/berkeley-function-call-leaderboard/bfcl_eval/data/BFCL_v4_simple_python.json
    converter:
      use: bfcl:Requests
      answers: https://raw.githubusercontent.com/ShishirPatil/gorilla/6ea57973c7a6097fd7c5915698c54c17c5b1b6c8/berkeley-function-call-leaderboard/bfcl_eval/data/possible_answer/BFCL_v4_simple_python.json
  - name: irrelevance
    path: https://raw.githubusercontent.com/ShishirPatil/gorilla/6ea57973c7a6097fd7c5915698c54c17c5b1b6c8/berkeley-function-call-leaderboard/bfcl_eval/data/BFCL_v4_irrelevance.json
    converter: bfcl:Requests
holdout: 0.15
scorers: [tool_calls, {use: "bfcl:Accepted", name: accepted}]
gate: {metric: tool_calls, significant: true}
train: {rows_per_step: 1, lr: 2.0e-4, max_new_tokens: 96, log_every: 10}
