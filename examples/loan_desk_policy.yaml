# Check it with: kitaru-adk policy check examples/loan_desk_policy.yaml
rules:
  - id: lending-limit
    tool: pay_out_loan
    when: args.amount > 50000
    action: deny
    reason: The desk lends at most $50,000
  - id: large-loan
    tool: pay_out_loan
    when: args.amount > 10000
    action: ask
    reason: Loans over $10,000 need a loan officer
    expires_in: 86400
pii:
  results: mask
