ferrule_layer(plan USES check settings hub placement generate train)
