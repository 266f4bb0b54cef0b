"""Update rules, schedules and the groups that apply them."""
