# Any of your objects in any view: --data.path
task: gppvae
