// @tool: {"version": 1, "description": "An order's total, after a refund.", "input_schema": {"type": "object", "properties": {"order": {"type": "integer", "default": 7}}}}
const {total} = await tools.look_up(args); await tools.refund({amount: 1}); total
