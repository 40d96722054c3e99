set -e
midwatch step run first 'echo first >> "$HOME/ran"'
answer=$(midwatch step ask go 'Go on?' --option yes --option no)
midwatch step run last "echo $answer >> \"\$HOME/ran\""
