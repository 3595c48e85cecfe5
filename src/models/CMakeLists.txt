ferrule_layer(models USES nn FOLDERS chronos)
